"""The user's code behind a run: a readable copy, and digests that ignore comments, formatting and installation."""

import ast
import dis
import functools
import hashlib
import inspect
import io
import sys
import types
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from pocketdqn.system.libraries import is_library_path

TOP_LEVEL_MODULES = ("main", "agent", "networks", "replay_buffer", "preprocessing")
CONSTANT_NAMES = ("GAME", "NETWORK_TYPE", "RECIPE", "OVERRIDES", "CUSTOM_SETTINGS")  # config.json records these
PACKAGE_KEY, NOTEBOOK_KEY = "pocketdqn/", "notebook.py"
TRAINING_ONLY_KEYS = ("main.py", "replay_buffer.py", PACKAGE_KEY)  # edits here leave a stored model as it is
PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# The parts of the package that cannot change what an agent learns or scores with a given config.json.
EXCLUDED_PARTS = (
    *("__init__", "arguments", "cli", "interactive", "lab", "report", "shortcuts", "study", "visualization"),
    *("config/additions", "config/recipes", "config/resolve", "runs/code_identity"),
)


class CodeIdentity(NamedTuple):
    texts: dict[str, str]  # the user's source files, by path relative to the import root
    digests: dict[str, str]  # of each of those, and of the package

    def find_changes(self, stored_digests: dict[str, str]) -> list[str]:
        return [name for name in self.digests | stored_digests if self.digests.get(name) != stored_digests.get(name)]


def identify_code(root: Path, *objects: Any) -> CodeIdentity:
    """Identify the five files in `root`, their local imports, and `objects`, such as a network's class."""
    texts: dict[str, str] = {}
    for module in TOP_LEVEL_MODULES:
        _collect_module(module, root, texts)
    seen: set[int] = set()
    definitions = dict(entry for obj in objects for entry in _iterate_definitions(obj, root, texts, seen))
    digests = {name: _hash(_normalize(text)) for name, text in sorted(texts.items())}
    if definitions:
        texts[NOTEBOOK_KEY] = "\n".join(definitions.values())
        digests[NOTEBOOK_KEY] = _hash("\n".join(definitions))
    return CodeIdentity(texts, digests | {PACKAGE_KEY: hash_package(PACKAGE_DIRECTORY)})


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@functools.cache
def hash_package(directory: Path) -> str:
    excluded = {directory / part for part in (*TOP_LEVEL_MODULES, *EXCLUDED_PARTS)}
    paths = sorted(directory.rglob("*.py"), key=lambda path: path.parts)
    included = [path for path in paths if excluded.isdisjoint([path.with_suffix(""), *path.parents])]
    return _hash("".join(_normalize(decode_source(path.read_bytes())) for path in included))


@functools.cache
def _normalize(text: str) -> str:
    """Return `text` without comments, docstrings, formatting, main.py's constants and the build hook's prefixes."""
    tree = ast.parse(text)
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            if statements := getattr(node, field, None):
                statements[:] = [_unprefix_import(item) for item in statements if not _is_ignored(item)]
                pending += statements
    try:
        return ast.unparse(tree)
    except RecursionError:  # an expression with hundreds of terms
        return text


def _is_ignored(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return True
        case (
            ast.Assign(targets=[ast.Name(id=name)], col_offset=0)
            | ast.AnnAssign(target=ast.Name(id=name), col_offset=0)
        ):
            return name in CONSTANT_NAMES
    return False


def _unprefix_import(node: ast.AST) -> ast.AST:
    match node:
        case ast.ImportFrom(module="pocketdqn", names=[alias]) if alias.name in TOP_LEVEL_MODULES:
            return ast.Import([alias])
        case ast.ImportFrom(module=str(module)) if module.removeprefix("pocketdqn.") in TOP_LEVEL_MODULES:
            node.module = module.removeprefix("pocketdqn.")
    return node


def _collect_module(name: str, root: Path, texts: dict[str, str]) -> None:
    """Add module `name`, its parent packages and their imports to `texts`, unless it is a library."""
    parts = name.split(".")
    if parts[0] == "pocketdqn" or parts[0] in sys.stdlib_module_names:
        return
    directories = [root] if name in TOP_LEVEL_MODULES else _list_import_directories(root)
    for length in range(1, len(parts) + 1):
        candidates = [f"{'/'.join(parts[:length])}{suffix}" for suffix in ("/__init__.py", ".py")]
        found = ((file, base / file) for base in directories for file in candidates if (base / file).is_file())
        file, path = next(found, ("", root))
        if file and file not in texts:
            texts[file] = decode_source(path.read_bytes())
            for imported in _iterate_imports(texts[file], file.split("/")[:-1]):
                _collect_module(imported, root, texts)


def _list_import_directories(root: Path) -> list[Path]:
    directories = [Path(entry).absolute() for entry in sys.path]
    local = [path for path in directories if not is_library_path(path)]
    return local if root == PACKAGE_DIRECTORY else [root, *local]


def _iterate_imports(text: str, package: list[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)


def _iterate_definitions(obj: Any, root: Path, texts: dict[str, str], seen: set[int]) -> Iterator[tuple[str, str]]:
    """Yield (fingerprint, source) for what a notebook or script defines behind `obj`. Modules go into `texts`."""
    if id(obj) in seen:
        return
    seen.add(id(obj))
    references: dict[str, Any] = {}
    if isinstance(obj, functools.partial):
        references = {"func": obj.func, "args": obj.args} | obj.keywords
    elif isinstance(obj, staticmethod | classmethod | property):
        references = {"function": getattr(obj, "fget", None) or obj.__func__}  # type: ignore[union-attr]
    elif isinstance(obj, types.ModuleType):
        _collect_module(obj.__name__, root, texts)
    elif isinstance(obj, type | types.FunctionType) and obj.__module__ != "__main__":
        _collect_module(obj.__module__ or "", root, texts)
        if isinstance(obj, types.FunctionType):
            references = dict(inspect.getclosurevars(obj).nonlocals)
    elif isinstance(obj, type):
        header = f"class {obj.__name__}({', '.join(base.__name__ for base in obj.__bases__)}):"
        yield header, header
        references = {name: value for name, value in vars(obj).items() if callable(value) or name[:2] != "__"}
        references |= {base.__name__: base for base in obj.__bases__}
    elif isinstance(obj, types.FunctionType):
        fingerprint, names = _fingerprint_code(obj.__code__)
        yield fingerprint, _get_source(obj)
        references = {name: obj.__globals__[name] for name in names if name in obj.__globals__}
        references |= {**inspect.getclosurevars(obj).nonlocals, **(obj.__kwdefaults__ or {})}
        references |= {f"{obj.__name__}_default_{index}": value for index, value in enumerate(obj.__defaults__ or ())}
    for name, value in references.items():
        if callable(value) or isinstance(value, types.ModuleType | classmethod | property):
            yield from _iterate_definitions(value, root, texts, seen)
        elif " at 0x" not in (line := f"{name} = {value!r}"):  # an address differs in every process
            yield line, line


def _fingerprint_code(code: types.CodeType) -> tuple[str, list[str]]:
    """Return the instructions as text, and the names that they use. Cell source is not always available."""
    lines, names = [code.co_qualname], list(code.co_names)
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, types.CodeType):
            argument, inner_names = _fingerprint_code(argument)
            names += inner_names
        if instruction.opname != "NOP":
            lines.append(f"{instruction.opname} {argument!r}")
    return "\n".join(lines), names


def _get_source(function: types.FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        dis.dis(function, file=(listing := io.StringIO()))
        return f"# The bytecode of {function.__qualname__}, whose source is not available:\n{listing.getvalue()}"
