"""Loaded micro-batches, which are any nesting of containers and tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal.state.tensors import raw_bytes


def map_tensors(batch: Any, change: Callable[[Any], Any], method: str) -> Any:
    """Apply `change` to each tensor, and to each object that, like one, has `method`."""
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        for key, value in batch.items():
            changed[key] = map_tensors(value, change, method)
        return changed
    if hasattr(batch, method):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [map_tensors(item, change, method) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_tensors(getattr(batch, field.name), change, method)
            object.__setattr__(twin, field.name, value)
        return twin
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch

    def move(item: Any) -> Any:
        return item.to(device, non_blocking=True) if isinstance(item, Tensor) else item.to(device)

    return map_tensors(batch, move, "to")


def digest(batch: Any) -> str:
    checksum = xxhash.xxh3_64()
    for block in _contents(batch):
        checksum.update(block)
    return checksum.hexdigest()


def _contents(batch: Any) -> Iterator[bytes | memoryview]:
    if isinstance(batch, Tensor) and batch.layout is torch.strided and not batch.is_nested:
        yield raw_bytes(batch)
    elif isinstance(batch, np.ndarray | np.generic) and batch.dtype.kind in "biufc":
        yield batch.tobytes()
    elif isinstance(batch, int | float | str | bytes):
        yield repr(batch).encode()
    elif isinstance(batch, Mapping):
        for key in sorted(batch, key=str):
            yield from _contents(batch[key])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _contents(item)
    elif dataclasses.is_dataclass(batch):
        yield from _contents([getattr(batch, field.name) for field in dataclasses.fields(batch)])
