"""Strict checkpoint state: an object is restored whole, or `StateError` names what does not match.

The project's classes list their keys in `STATE_KEYS`. Attributes that a user adds are found by reflection.
"""

import copyreg
import dataclasses
import enum
import functools
import inspect
import logging
import sys
import types
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

PLAIN_TYPES = (bool, int, float, str, bytes, type(None))
CONSTANT_TYPES = (type, types.ModuleType, functools.partial, gym.Space, logging.Logger, PurePath, range, np.dtype)
COLLECTION_TYPES = (dict, list, tuple, set, frozenset, deque, bytearray)
CLASS_KEY, UNSUPPORTED_KEY = "<class>", "<unsupported>"


class StateError(ValueError):
    """A stored state does not match the object that should receive it."""


class Stateful:
    """Checkpoints the attributes in `STATE_KEYS` under their keys, and any other public one under its name."""

    STATE_KEYS: ClassVar[dict[str, str]] = {}  # checkpoint key: attribute name

    def list_transient_attributes(self) -> Collection[str]:
        """Return the names of the public attributes that `state_dict` leaves out."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        return _get_attribute_states(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _set_attribute_states(self, state)


def require_keys(owner: str, stored: Collection[str], expected: Collection[str]) -> None:
    missing = [key for key in expected if key not in stored]
    unexpected = [key for key in stored if key not in expected]
    if missing or unexpected:
        raise StateError(f"{owner}: missing keys {missing}, unexpected keys {unexpected}")


def _get_attribute_states(obj: Any) -> dict[str, Any]:
    """Return the state of each attribute by checkpoint key. Arrays are not copied."""
    states = {}
    for key, name in _get_attribute_names(obj).items():
        try:
            states[key] = get_state(getattr(obj, name))
        except RecursionError:
            states[key] = {UNSUPPORTED_KEY: "reference cycle"}
    return states


def _set_attribute_states(obj: Any, states: dict[str, Any]) -> None:
    names = _get_attribute_names(obj)
    # An attribute that a method other than __init__ creates is absent from a new object.
    assigned = {name for cls in type(obj).__mro__ for name in vars(cls).get("__static_attributes__", ())}
    names |= {key: key for key in states if key in assigned and not hasattr(obj, key)}
    require_keys(type(obj).__name__, states, names)
    for key, name in names.items():
        try:
            object.__setattr__(obj, name, set_state(getattr(obj, name, None), states[key]))
        except StateError as error:
            raise StateError(f"{type(obj).__name__}.{name}: {error}") from None


def get_state(value: Any) -> Any:
    """Return `value` as plain data, arrays and tensors. `find_unsupported` lists the parts with no such form."""
    if type(value) in PLAIN_TYPES or _is_numeric_array(value):
        return value
    value = _skip_stateless_wrappers(value)
    if type(value) is list:
        return [get_state(item) for item in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: get_state(item) for key, item in value.items()}
    return {CLASS_KEY: f"{type(value).__module__}:{type(value).__qualname__}"} | _get_contents(value)


def _get_contents(value: Any) -> dict[str, Any]:
    if _is_constant(value):
        return {}
    if hasattr(value, "state_dict"):
        return dict(value.state_dict())
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if getter := getattr(value, "get_state", None) or getattr(value, "getstate", None):  # other random generators
        return {"items": get_state(getter())}
    if isinstance(value, enum.Enum):
        return {"items": get_state(value.value)}
    if isinstance(value, np.number | np.bool | bytearray):
        return {"items": np.array(value)}
    if isinstance(value, COLLECTION_TYPES):
        items = map(list, value.items()) if isinstance(value, dict) else value
        return {"items": get_state(list(items)), "maxlen": getattr(value, "maxlen", None)}
    if _has_only_attributes(value):
        return _get_attribute_states(value)
    return {UNSUPPORTED_KEY: type(value).__name__}


def set_state(current: Any, state: Any) -> Any:
    """Return the value that `state` describes. `current`, the initial value, is updated in place if possible."""
    if isinstance(state, bytes) and isinstance(current, bytearray):
        return bytearray(state)
    if type(state) in PLAIN_TYPES:
        return state
    if _is_numeric_array(state):
        return _set_array(current, state)
    if isinstance(state, list):
        return _set_collection(current, type(current) if isinstance(current, COLLECTION_TYPES) else list, state)
    contents = {key: item for key, item in state.items() if key != CLASS_KEY}
    if isinstance(current, gym.Env) and contents.keys() == {"env"}:  # formats 1 to 4 stored stateless wrappers too
        return set_state(current, contents["env"])
    if (env := _skip_stateless_wrappers(current)) is not current:
        set_state(env, state)
        return current
    if CLASS_KEY not in state and (type(current) in PLAIN_TYPES or isinstance(current, dict)):
        return _set_collection(current, dict, list(map(list, contents.items())))
    cls: Any = _find_class(state[CLASS_KEY]) if type(current) in PLAIN_TYPES else type(current)
    if _is_constant(current):
        return current
    if hasattr(current, "state_dict"):
        for group in contents.get("param_groups", ()):  # torch would load another optimizer's state without an error
            stored_name = state.get(CLASS_KEY, cls.__qualname__).rpartition(":")[2]  # absent in formats 1 to 4
            if stored_name != cls.__qualname__:
                raise StateError(f"stored optimizer {stored_name}, expected {cls.__qualname__}")
            require_keys(cls.__name__, group, group.keys() & {"params", *current.param_groups[0]})
        current.load_state_dict(contents)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = contents
    elif setter := getattr(current, "set_state", None) or getattr(current, "setstate", None):
        setter(set_state(None, contents["items"]))
    elif issubclass(cls, (enum.Enum, np.generic, *COLLECTION_TYPES)):
        if "items" not in contents:
            raise StateError(f"the checkpoint does not hold this {cls.__name__}")
        if issubclass(cls, enum.Enum | np.generic | bytearray):
            return cls(set_state(None, contents["items"]))
        return _set_collection(current, cls, contents["items"], contents["maxlen"])
    else:
        if type(current) in PLAIN_TYPES:
            current = object.__new__(cls)
            for name in contents.keys() & {field.name for field in dataclasses.fields(cls)}:
                object.__setattr__(current, name, None)
        _set_attribute_states(current, contents)
    return current


def find_unsupported(state: Any, path: str = "") -> Iterator[str]:
    """Yield a description of each value that `get_state` could not store."""
    if isinstance(state, dict) and UNSUPPORTED_KEY in state:
        yield f"{path.lstrip('.')} ({state[UNSUPPORTED_KEY]})"
    elif isinstance(state, dict):
        for key, item in state.items():
            yield from find_unsupported(item, f"{path}.{key}")
    elif isinstance(state, list):
        for item in state:
            yield from find_unsupported(item, path)


def _set_array(current: Any, state: Any) -> Any:
    if _is_numeric_array(current) and all(current.shape) and current.shape != state.shape:
        raise StateError(f"stored shape {tuple(state.shape)}, expected {tuple(current.shape)}")
    if isinstance(state, np.ndarray):
        return state.copy()
    if hasattr(current, "detach") and current.shape == state.shape:
        current.detach().copy_(state)  # keeps the device and the memory layout
        return current
    return state


def _set_collection(current: Any, cls: Any, states: list[Any], maxlen: int | None = None) -> Any:
    if issubclass(cls, dict):
        result = current if isinstance(current, dict) else cls()
        keys = [set_state(None, key) for key, _ in states]
        values = {key: set_state(result.get(key), state) for key, (_, state) in zip(keys, states, strict=True)}
        result.clear()
        result.update(values)
        return result
    initial = list(current) if isinstance(current, list | tuple | deque) else []
    items = [set_state(initial[index] if index < len(initial) else None, state) for index, state in enumerate(states)]
    if issubclass(cls, deque):
        return cls(items, getattr(current, "maxlen", maxlen))
    return getattr(cls, "_make", cls)(items)


def _find_class(name: str) -> type:
    """Look up a data-only class among the imported modules. A checkpoint never triggers an import."""
    module, _, qualified_name = name.partition(":")
    cls: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        cls = getattr(cls, "__dict__", {}).get(part)
    value_types = (enum.Enum, np.generic, tuple)
    is_collection = cls in COLLECTION_TYPES or name in ("collections:Counter", "collections:OrderedDict")
    if isinstance(cls, type) and (is_collection or issubclass(cls, value_types) or dataclasses.is_dataclass(cls)):
        return cls
    raise StateError(f"a stored {qualified_name} can only be loaded into one that __init__ creates")


def _get_attribute_names(obj: Any) -> dict[str, str]:
    """Map each checkpoint key to its attribute. Only helper objects have their private attributes stored."""
    state = object.__getstate__(obj) or {}
    attributes: Any = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
    key_by_name = {name: key for key, name in getattr(obj, "STATE_KEYS", {}).items()}
    transient = obj.list_transient_attributes() if isinstance(obj, Stateful) else ()
    skips_private = isinstance(obj, Stateful | gym.Env)
    return {
        key_by_name.get(name, name): name
        for name, value in attributes.items()
        if not (name in transient or _is_constant(value) or (skips_private and name.startswith("_")))
    }


def _skip_stateless_wrappers(env: Any) -> Any:
    while isinstance(env, gym.Wrapper) and _get_attribute_names(env).keys() == {"env"}:
        env = env.env
    return env


def _is_numeric_array(value: Any) -> bool:
    """Recognise tensors without importing torch, which environment workers do not load."""
    return value.dtype.kind in "biufc" if isinstance(value, np.ndarray) else hasattr(value, "__dlpack__")


def _is_constant(value: Any) -> bool:
    cls = type(value)
    is_config = cls.__module__.startswith("pocketdqn.config")
    is_torch_constant = cls.__module__ == "torch" and cls.__name__ in ("device", "dtype")
    return is_config or is_torch_constant or isinstance(value, CONSTANT_TYPES) or inspect.isroutine(value)


def _has_only_attributes(value: Any) -> bool:
    """Return whether the attributes are all of the object's state, unlike those of a file or an extension type."""
    if isinstance(value, gym.Env | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        return True
    try:
        return value.__reduce_ex__(4)[:2] == (copyreg.__newobj__, (type(value),)) and not hasattr(value, "__setstate__")  # type: ignore[attr-defined]
    except TypeError:
        return False
