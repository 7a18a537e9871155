"""Identifying the source code that trained a run."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMOKE_TEST_ARGS, inject_step_callbacks, interrupt, read_json

import hatch_build
import main
from pocketdqn.runs.code_identity import NOTEBOOK_KEY, PACKAGE_DIRECTORY, TOP_LEVEL_MODULES, hash_package, identify_code

NOTEBOOK_CELL = """
WIDTH = 64
def make_layer():
    return [WIDTH for _ in range(2)]
class Tiny:
    def __init__(self, depth=1):
        self.layer = make_layer()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Use a copy of the five top-level files as the project root. Its agent.py imports a local package."""
    root = tmp_path / "project"
    (root / "ideas").mkdir(parents=True)
    for module in TOP_LEVEL_MODULES:
        shutil.copy(ROOT / f"{module}.py", root)
    (root / "ideas/__init__.py").write_text("from . import bonus\n")
    (root / "ideas/bonus.py").write_text("SCALE = 1\n")
    (root / "unused.py").write_text("SCALE = 1\n")
    append_text(root / "agent.py", "import ideas\n")
    monkeypatch.setattr(main, "__file__", str(root / "main.py"))
    return root


def append_text(path, text):
    path.write_text(path.read_text() + text)


def identify_notebook(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return identify_code(ROOT, namespace["Tiny"])


def test_identity_ignores_comments_formatting_and_constants(project):
    digests = identify_code(project).digests
    text = (project / "main.py").read_text().replace('GAME = "Pong"', "GAME = 'Qbert'").replace('"""Deep', '"""My')
    (project / "main.py").write_bytes(f"\ufeff# A comment.\n\n{text}".replace("\n", "\r\n").encode())
    (project / "ideas/bonus.py").write_text("SCALE = (\n    1  # tuned\n)")
    (project / "unused.py").write_text("SCALE = 2\n")
    assert identify_code(project).digests == digests


def test_identity_ignores_build_hook_prefixes(project):
    digests = identify_code(project).digests
    for path in project.glob("*.py"):
        path.write_text(hatch_build.IMPORT.sub(hatch_build.prefix_import, path.read_text()))
    assert "from pocketdqn.agent" in (project / "main.py").read_text()
    assert identify_code(project).digests == digests


@pytest.mark.parametrize(
    ("file", "is_covered"),
    [
        ("kernels/rmsprop.py", True),
        ("config/groups.py", True),
        ("learning/__init__.py", True),
        ("config/recipes.py", False),
        ("report/tables.py", False),
        ("__init__.py", False),
    ],
)
def test_package_digest_covers_training_code_only(tmp_path, file, is_covered):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    append_text(package / file, "SCALE = 2\n")
    assert (hash_package(package) != hash_package(PACKAGE_DIRECTORY)) == is_covered


def test_identity_covers_imported_local_modules(project):
    digests = identify_code(project).digests
    (project / "ideas/bonus.py").write_text("SCALE = 2\n")
    assert identify_code(project).find_changes(digests) == ["ideas/bonus.py"]


def test_identity_excludes_libraries_on_custom_path(project, tmp_path, monkeypatch):
    (tmp_path / "libraries/helper-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "libraries/helper.py").write_text("SCALE = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    append_text(project / "agent.py", "import helper\n")
    assert "helper.py" not in identify_code(project).texts


def test_identity_covers_deeply_nested_expression(project):
    digests = identify_code(project).digests
    (project / "ideas/bonus.py").write_text("SCALE = 1" + " + 1" * 600)
    assert identify_code(project).find_changes(digests) == ["ideas/bonus.py"]


def test_identity_covers_network_registered_from_another_module(project, monkeypatch):
    (project / "my_network.py").write_text("class Tiny: ...\n")
    monkeypatch.syspath_prepend(project)
    network = __import__("my_network").Tiny
    del sys.modules["my_network"]
    assert "my_network.py" in identify_code(project, network).texts


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("WIDTH = 64", "WIDTH = 32", [NOTEBOOK_KEY]),
        ("range(2)", "range(3)", [NOTEBOOK_KEY]),
        ("depth=1", "depth=2", [NOTEBOOK_KEY]),
        ("        self.layer", '        """A docstring."""\n\n        # A comment.\n        self.layer', []),
    ],
)
def test_identity_covers_notebook_network(old, new, expected):
    digests = identify_notebook(NOTEBOOK_CELL).digests
    assert identify_notebook(NOTEBOOK_CELL.replace(old, new)).find_changes(digests) == expected


def test_report_separates_runs_of_edited_code(run_cli, project):
    flags = [*SMOKE_TEST_ARGS, "--steps", 240]
    run_cli(*flags, "--seed", 0, "--out", "runs/old")
    with inject_step_callbacks({220: interrupt}):
        run_cli(*flags, "--seed", 1, "--out", "runs/mixed", status=130)
    (project / "ideas/bonus.py").write_text("SCALE = 2\n")
    assert "ideas/bonus.py changed" in run_cli("resume", "runs/mixed").err
    run_cli(*flags, "--seed", 2, "--out", "runs/new")
    assert read_json("runs/mixed/config.json")["sources"] == read_json("runs/new/config.json")["sources"]
    assert Path("runs/mixed/source/ideas/bonus.py").read_text() == "SCALE = 2\n"
    assert Path("runs/mixed/source-until-220-steps/ideas/bonus.py").read_text() == "SCALE = 1\n"
    assert "mixed was resumed with edited code" in run_cli("report", "runs").out
    assert Path("runs/report-files/scores.md").read_text().count("original, code") == 3


def test_copied_model_warns_about_edited_code(run_cli, project):
    run_cli(*SMOKE_TEST_ARGS, "--steps", 240, "--out", "run")
    command = ["watch", shutil.copy("run/model.pt", "copy.pt"), "--steps", 1, "--save", "copy.gif"]
    append_text(project / "preprocessing.py", "# A comment.\n")
    assert run_cli(*command).err == ""
    append_text(project / "preprocessing.py", "FRAME_SIZE = 80\n")
    assert "preprocessing.py changed since copy.pt was trained" in run_cli(*command).err
