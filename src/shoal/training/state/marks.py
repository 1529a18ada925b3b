"""Cheap signs that something has changed. They mean nothing in another process."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.training.state.shards import local

_SAMPLED = 64
_SMALL = 1024


def mark(value: Any, *, by_value: bool = False) -> object:
    """Of a long sequence or array, it looks at a part only. `by_value` is for copies of tensors."""
    if isinstance(value, float):
        return value.hex()  # NaN would not equal itself.
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, dict):
        last = itertools.islice(reversed(value.items()), _SMALL)
        return len(value), [(key, mark(item, by_value=by_value)) for key, item in last]
    if isinstance(value, (list, tuple, deque)):
        items = itertools.islice(reversed(value), _SAMPLED)
        return len(value), [mark(item, by_value=by_value) for item in items]
    if isinstance(value, Tensor):
        if by_value:
            return _as_bytes(sample(value)).tolist() if is_dense(value) else None
        return (local(value).data_ptr() if is_dense(value) else id(value)), value._version
    if isinstance(value, (np.ndarray, np.generic)):
        return value.flat[:: _stride(value.size)].tobytes()
    return len(value) if isinstance(value, set) else None


def is_dense(tensor: Tensor) -> bool:
    """Of a sharded one, this and `sample` speak of this process's part."""
    tensor = local(tensor)
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_inference()
    )


class Identities:
    """Which objects some live collections hold."""

    def __init__(self, collections: Iterable[Iterable[object]]) -> None:
        self._collections = list(collections)
        self._held = self._gather()

    def have_changed(self) -> bool:
        held = self._gather()
        return len(held) != len(self._held) or not all(map(operator.is_, held, self._held))

    def _gather(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._collections))


class Probe:
    """Some values of each tensor, since a write through `.data` leaves no other sign.

    Reading does not wait for a GPU.
    """

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []

    def read(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        tensors = list(filter(is_dense, map(local, tensors)))
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            alike: dict[object, list[Tensor]] = {}
            for tensor in tensors:
                alike.setdefault((tensor.dtype, tensor.device), []).append(sample(tensor))
            self._addresses, self._views = addresses, list(alike.values())
        return [torch.cat(views) for views in self._views]


def count_non_finite(samples: Iterable[Tensor]) -> int:
    floats = (values for values in samples if values.is_floating_point() and values.itemsize > 1)
    suspects = (values for values in floats if not math.isfinite(values.sum()))
    return sum(len(values) - int(values.isfinite().sum()) for values in suspects)


def same_bits(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
    return all(
        a is not None and b is not None and torch.equal(_as_bytes(a), _as_bytes(b).to(a.device))
        for a, b in itertools.zip_longest(ours, theirs)
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def _stride(count: int) -> int:
    return 1 if count <= _SMALL else count // _SAMPLED | 1  # Odd, so as to cross the columns.


def sample(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    count = min(tensor.numel(), 1) if 0 in tensor.stride() else tensor.numel()
    stride = _stride(count)
    return tensor.detach().as_strided((-(-count // stride),), (stride,))
