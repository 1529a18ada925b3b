"""Nested state as JSON values and a list of tensors. Unlike a pickle, it cannot hold code.

None, booleans, text and ordinary numbers stand for themselves. All else is [kind, *contents].
"""

import base64
import collections
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.errors import ShoalError, UsageError
from shoal.training.state.tensors import dtype_name, dtype_named

Path = tuple[object, ...]

_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "size": torch.Size}
_SETS: dict[str, type] = {"set": set, "frozenset": frozenset}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_NAMES = {kind: name for name, kind in (_MAPPINGS | _SEQUENCES | _SETS).items()}


def label(path: Path) -> str:
    return ".".join(map(str, path))


def is_a_plain_container(value: object) -> bool:
    """A subclass of one is not."""
    return type(value) in (*_NAMES, collections.deque, collections.defaultdict)


def encode(value: Any, path: Path, keep: Callable[[Path, Tensor], int]) -> Any:
    """`keep` stores a tensor, and returns its number."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if kind is float:
        return value if math.isfinite(value) else ["float", str(value)]
    if isinstance(value, Tensor):
        if not value.is_sparse:
            return ["tensor", keep(path, value)]
        parts = keep((*path, "indices"), value._indices()), keep((*path, "values"), value._values())
        return ["sparse", *parts, list(value.shape), value.is_coalesced()]

    def items(sequence: Any) -> list[Any]:
        return [encode(item, (*path, index), keep) for index, item in enumerate(sequence)]

    def pairs() -> list[Any]:
        return [[encode(k, path, keep), encode(v, (*path, k), keep)] for k, v in value.items()]

    name = _NAMES.get(kind)
    if name in _MAPPINGS:
        return [name, pairs()]
    if name in _SEQUENCES:
        return [name, items(value)]
    if name in _SETS:
        return [name, items(sorted(value, key=repr))]
    if kind is collections.deque:
        return ["deque", items(value), value.maxlen]
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", pairs(), value.default_factory.__name__]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        data = keep(path, torch.from_numpy(np.array(value, order="C")))
        return ["array" if isinstance(value, np.ndarray) else "scalar", data]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind is torch.dtype:
        return ["dtype", dtype_name(value)]
    if isinstance(value, torch.device | pathlib.Path):
        return ["device" if kind is torch.device else "path", str(value)]
    raise UsageError(
        f"cannot keep {label(path)}, of type {kind.__name__}: plain data is tensors, numbers, "
        "arrays of numbers, text and plain containers. Track an object with a state_dict by itself"
    )


def decode(form: Any, tensors: Sequence[Tensor]) -> Any:
    def items(forms: list[Any]) -> list[Any]:
        return [decode(item, tensors) for item in forms]

    def pairs(forms: list[Any]) -> dict[Any, Any]:
        return {decode(key, tensors): decode(item, tensors) for key, item in forms}

    match form:
        case None | bool() | int() | float() | str():
            return form
        case ["tensor", int(number)]:
            return tensors[number]
        case [name, contents] if name in _MAPPINGS:
            return _MAPPINGS[name](pairs(contents))
        case [name, contents] if name in _SEQUENCES or name in _SETS:
            return (_SEQUENCES | _SETS)[name](items(contents))
        case ["deque", contents, maxlen]:
            return collections.deque(items(contents), maxlen)
        case ["defaultdict", contents, factory]:
            return collections.defaultdict(_FACTORIES[factory], pairs(contents))
        case ["sparse", indices, values, shape, coalesced]:
            return torch.sparse_coo_tensor(
                tensors[indices],
                tensors[values],
                shape,
                is_coalesced=coalesced,
                check_invariants=True,
            )
        case ["array", number]:
            return tensors[number].numpy()
        case ["scalar", number]:
            return tensors[number].numpy()[()]
        case ["int", digits]:
            return int(digits, 16)
        case ["float", text]:
            return float(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["dtype", name]:
            return dtype_named(name)
        case ["device", text]:
            return torch.device(text)
        case ["path", text]:
            return pathlib.Path(text)
    raise ShoalError(f"the state holds a value of an unknown kind: {str(form)[:60]}")
