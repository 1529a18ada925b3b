"""Finding objects that a script holds, but has not given to Shoal."""

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

NEARBY = 2
"""A depth that reaches a variable's attributes and theirs, but not a library's insides."""

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 1024
"""Of one container. A longer one holds samples."""
_LEAVES = (str, bytes, int, float, type(None), Tensor, np.ndarray, types.ModuleType)
_PACKAGE = str(Path(__file__).parents[2])


def find(roots: Mapping[str, Any], kinds: Any, depth: int, *, avoiding: Any = ()) -> dict[str, Any]:
    """The instances of `kinds` within `depth` references of the roots, each by its shortest path.

    It runs none of the objects' code, and does not look inside instances of `avoiding`.
    """
    found, seen = {}, set[int]()
    queue = deque((name, root, depth) for name, root in sorted(roots.items()))
    while queue and len(seen) < _MOST_OBJECTS:
        path, obj, left = queue.popleft()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if issubclass(type(obj), kinds):
            found[path] = obj
        elif left and not issubclass(type(obj), avoiding):
            queue.extend(
                (f"{path}.{name}", part, left - 1)
                for name, part in _parts(obj)
                if not issubclass(type(part), _LEAVES)
            )
    return found


def script_variables() -> dict[str, Any]:
    """Those of the callers outside Shoal, but for classes and functions. The innermost wins."""
    variables: dict[str, Any] = {}
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            variables = {**frame.f_globals, **frame.f_locals, **variables}
        frame = frame.f_back
    return {
        name: value
        for name, value in variables.items()
        if not name.startswith("__")
        and not issubclass(type(value), (*_LEAVES, type, types.FunctionType))
        and not str(type(value).__module__).startswith("shoal.")
    }


def _parts(obj: Any) -> Iterable[tuple[object, Any]]:
    kind = type(obj)
    if issubclass(kind, dict):
        items = enumerate(list(itertools.islice(dict.items(obj), _MOST_ITEMS)))
        return [(key if type(key) in (str, int) else place, item) for place, (key, item) in items]
    if kind in (list, tuple, deque):
        return enumerate(list(itertools.islice(obj, _MOST_ITEMS)))
    if kind is types.FunctionType:
        return _captured(obj)
    if kind is types.MethodType:
        return [("__self__", obj.__self__), ("__func__", obj.__func__)]
    if kind is types.BuiltinMethodType:
        return [("__self__", obj.__self__)]
    if kind is functools.partial:
        return [("func", obj.func), *enumerate(obj.args), *obj.keywords.items()]
    if issubclass(kind, type):
        return [*vars(obj).items(), ("__base__", obj.__base__)] if _is_users(obj) else []
    try:
        return [*object.__getattribute__(obj, "__dict__").items(), ("__class__", kind)]
    except AttributeError:
        return []


def _captured(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not bound yet.
            continue
    yield from enumerate(function.__defaults__ or ())
    if _is_users(function):
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


def _is_users(definition: type | types.FunctionType) -> bool:
    """A library's classes and globals lead everywhere."""
    name = str(definition.__module__)
    if name.partition(".")[0] in (*sys.stdlib_module_names, "shoal"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or "-packages" not in file
