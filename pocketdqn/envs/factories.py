"""Find the function that creates a Gymnasium environment, from its name in `--game`.

A stored run also supplies that name. So it never selects a library's function, or a file in a run directory.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from pocketdqn.config.games import GAMES, list_gymnasium_ids
from pocketdqn.errors import InputError, format_nearest
from pocketdqn.system.libraries import SITE_DIRECTORIES, is_library_path

SCRIPT_MODULE = "python"  # stands for __main__ in a function's name
_registered_factories: dict[str, Callable[[], Any]] = {}


def register_factory(factory: Callable[[], Any], name: str | None = None) -> str:
    """Make `factory` available to this process as `name`, by default `module:function`. Return that name."""
    if name is None:
        function: Any = getattr(factory, "func", factory)
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__), flags=re.ASCII)
        if getattr(sys.modules.get(function.__module__), name, None) is not factory:  # a lambda, closure or partial
            description = re.sub(r" at 0x[^>]*", "", _describe_factory(factory))  # addresses differ between processes
            name += "_" + hashlib.sha256(description.encode()).hexdigest()[:6]
        name = f"{SCRIPT_MODULE if function.__module__ == '__main__' else function.__module__}:{name}"
    elif ":" not in name or not callable(factory):
        raise InputError(f"`game` must be a function, for a run that was trained on one; this run's game is {name}.")
    _registered_factories[name] = factory
    return name


def find_factory(game: str) -> Callable[[], Any]:
    if game in _registered_factories:
        return _registered_factories[game]
    module_name, _, name = game.rpartition(":")
    module = _import_module(game, module_name) if module_name else None
    if name in gym.registry:
        return functools.partial(gym.make, gym.spec(name), disable_env_checker=True)
    if module is None or not name.isidentifier():
        nearest = format_nearest(name, GAMES + list_gymnasium_ids())
        raise InputError(f"--game: {game!r} is unknown; the nearest are {nearest}.")
    function = vars(module).get(name)
    if not callable(function):
        raise InputError(f"--game {game}: {name} is not defined; define it, or use lab.load(run, game=function).")
    owner = module.__name__ if isinstance(function, functools.partial) else getattr(function, "__module__", None)
    if name == "main" or _is_library_module(owner or "builtins"):
        raise InputError(f"--game {game} is a library's function or an entry point; call it from your own function.")
    return function


def list_factory_sources(game: str) -> list[Any]:
    """Return the objects whose code defines the environment, for the run's code identity."""
    factory: Any = find_factory(game)
    spec = next(iter(getattr(factory, "args", ())), None)
    if not isinstance(spec, EnvSpec):
        return [factory]
    entry_point: Any = spec.entry_point
    if isinstance(entry_point, str):
        with contextlib.suppress(gym.error.Error, ImportError):  # creating the environment reports these
            entry_point = load_env_creator(entry_point)
    return [entry_point, sys.modules.get(game.rpartition(":")[0])]


def _describe_factory(factory: Any) -> str:
    """Return text that distinguishes functions with the same name."""
    if isinstance(factory, functools.partial):
        return repr((_describe_factory(factory.func), factory.args, factory.keywords))
    if not inspect.isfunction(factory):
        return repr(factory)
    code = factory.__code__
    variables = inspect.getclosurevars(factory)
    return repr((code.co_code, code.co_consts, code.co_names, factory.__defaults__, *variables[:2]))


def _is_library_module(name: str) -> bool:
    if name == "__main__":
        return False
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    return is_library_path(path) or name.partition(".")[0] in {"pocketdqn", *sys.stdlib_module_names}


def _find_run_file(directory: Path, package_depth: int = 0) -> Path | None:
    """Return a run's config.json in `directory` or above, or a model.pt up to the import root or beside source/."""
    for depth, parent in enumerate([directory, *directory.parents]):
        with contextlib.suppress(OSError, ValueError, TypeError):
            if "warmup_steps" in json.loads((parent / "config.json").read_bytes()):
                return parent / "config.json"
        if depth <= package_depth + (directory.name == "source") and (parent / "model.pt").exists():
            return parent / "model.pt"
    return None


def _import_module(game: str, name: str) -> ModuleType:
    if name == SCRIPT_MODULE:
        return sys.modules["__main__"]
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        raise InputError(f"--game {game}: {name} is a program or a standard library module, and has no environments.")
    run_file = _find_run_file(Path.cwd())
    if not run_file and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        for length in range(1, len(parts) + 1):  # find_spec imports the parent package, so check that one first
            prefix = ".".join(parts[:length])
            spec = None if prefix in sys.modules else importlib.util.find_spec(prefix)
            if spec and spec.origin:
                directory = Path(spec.origin).absolute().parent
                is_installed = any(map(directory.is_relative_to, SITE_DIRECTORIES))  # a run can fake metadata
                if not is_installed and (path := _find_run_file(directory, length - (spec.parent != prefix))):
                    raise InputError(f"--game {game}: code beside or below {path} is never imported; move either.")
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = f"a working directory without {run_file}" if run_file else "the working directory"
        raise InputError(f"--game {game}: {error}; install it, or put it in {hint}.") from None
