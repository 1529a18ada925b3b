"""Finding objects that a script holds, but has not given to Shoal."""

import functools
import inspect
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
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "trl")
"""Their adapters look after their variables."""
_seen_modules: set[str] = set()
_own_modules: list[str] = []


def find(roots: Mapping[str, Any], kinds: Any, depth: int, *, avoiding: Any = ()) -> dict[str, Any]:
    """The instances of `kinds` within `depth` references of the roots, each by its shortest path.

    It runs none of the objects' code, and does not look inside instances of `avoiding`.
    """
    found = everything(roots, depth, avoiding=(kinds, avoiding))
    return {path: obj for path, obj in found.items() if issubclass(type(obj), kinds)}


def everything(roots: Mapping[str, Any], depth: int, *, avoiding: Any) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    queue = deque((name, roots[name], depth) for name in sorted(roots))
    while queue and len(found) < _MOST_OBJECTS:
        path, obj, left = queue.popleft()
        if id(obj) in found:
            continue
        found[id(obj)] = path, obj
        if left and not issubclass(type(obj), avoiding) and not is_shoals(obj):
            queue.extend(
                (f"{path}.{name}", part, left - 1)
                for name, part in _parts(obj)
                if not issubclass(type(part), _LEAVES)
            )
    return dict(found.values())


def callers_variables() -> dict[str, Any]:
    """Those of the functions outside Shoal that are running. The innermost wins."""
    variables: dict[str, Any] = {}
    frame: types.FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not frame.f_code.co_filename.startswith(_PACKAGE) and package not in _FRAMEWORKS:
            variables = {**frame.f_globals, **_locals_of(frame), **variables}
        frame = frame.f_back
    return variables


def script_variables() -> dict[str, Any]:
    """The callers', and the globals of the user's other modules."""
    others = {
        f"{module}:{name}": value
        for module in _users_modules()
        for name, value in list(attributes_of(sys.modules.get(module)).items())
    }
    return {
        name: value
        for name, value in (others | callers_variables()).items()
        if not name.rpartition(":")[2].startswith("__") and not issubclass(type(value), _LEAVES)
    }


def attributes_of(obj: object) -> dict[Any, Any]:
    """The live table. A dict is its own."""
    if type(obj) is dict:
        return obj
    try:
        table = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return table if type(table) is dict else {}


def is_shoals(obj: object) -> bool:
    return str(getattr(type(obj), "__module__", "")).startswith("shoal.training.")


def is_users(definition: type | types.FunctionType) -> bool:
    """A library's classes and globals lead everywhere."""
    return _is_users_module(str(getattr(definition, "__module__", "")))


def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package == "shoal":
        return False
    file = attributes_of(sys.modules.get(name)).get("__file__") or ""
    return name == "__main__" or "-packages" not in str(file)


def _users_modules() -> list[str]:
    # The older ones have been seen. In a fork, touching their names would copy thousands of pages.
    newer = itertools.takewhile(__name__.__ne__, reversed(sys.modules))
    for name in sorted(set(newer if _seen_modules else sys.modules) - _seen_modules):
        _seen_modules.add(name)
        has_file = attributes_of(sys.modules.get(name)).get("__file__")
        if has_file and _is_users_module(name) and not name.startswith("__"):
            _own_modules.append(name)
    return _own_modules


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, and with it what the script goes on to
    # delete. A fourth reference would be the script's own, from `locals()`.
    is_kept = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_kept and sys.getrefcount(snapshot) == 3:
        snapshot.clear()
    return found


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
        return [*vars(obj).items(), ("__base__", obj.__base__)] if is_users(obj) else []
    return [*attributes_of(obj).items(), ("__class__", kind)]


def _captured(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not bound yet.
            continue
    yield from enumerate(function.__defaults__ or ())
    if is_users(function):
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


_users_modules()  # Here, a template does most of that work once for all its replicas.
