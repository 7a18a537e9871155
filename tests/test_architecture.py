"""The import layers of docs/architecture.md."""

import ast
import graphlib

import pytest
from helpers import ROOT

from pocketdqn.runs.code_identity import TOP_LEVEL_MODULES

LAYERS = [
    ("errors", "system"),
    ("config", "storage", "kernels"),
    ("envs", "learning", "trunk"),
    ("training", "evaluation", "runs"),
    ("linear", "visualization"),
    ("study", "report", "interactive"),
    ("api",),
    ("arguments", "cli", "shortcuts", "lab"),
]
LAYER_INDICES = {component: index for index, layer in enumerate(LAYERS) for component in layer}
MODULE_PATHS = sorted(path for path in (ROOT / "pocketdqn").rglob("*.py") if path != ROOT / "pocketdqn/__init__.py")


def get_component(path):
    return path.relative_to(ROOT / "pocketdqn").with_suffix("").parts[0]


def list_imports(path):
    """Return the dotted name of everything that the file imports, split into parts."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


@pytest.fixture(scope="module")
def dependencies():
    graph = {component: set() for component in map(get_component, MODULE_PATHS)}
    for path in MODULE_PATHS:
        graph[get_component(path)] |= {parts[1] for parts in list_imports(path) if parts[0] == "pocketdqn"} - {
            "__version__"
        }
    return {component: imported - {component} for component, imported in graph.items()}


def test_layers_cover_every_component(dependencies):
    assert dependencies.keys() == LAYER_INDICES.keys()


def test_components_import_no_higher_layer(dependencies):
    edges = [(component, imported) for component in dependencies for imported in dependencies[component]]
    assert [edge for edge in edges if LAYER_INDICES[edge[1]] > LAYER_INDICES[edge[0]]] == []


def test_components_have_no_import_cycle(dependencies):
    assert len(list(graphlib.TopologicalSorter(dependencies).static_order())) == len(dependencies)


def test_package_never_imports_top_level_files():
    assert [path for path in MODULE_PATHS if any(parts[0] in TOP_LEVEL_MODULES for parts in list_imports(path))] == []
