"""Loaded micro-batches, which are any nesting of containers and tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal.training.state.tensors import raw_bytes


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


def private_copy(sample: Any) -> Any:
    """For a collate function, which may change what it is given."""
    if isinstance(sample, Tensor):
        return sample.clone()
    if type(sample) is dict:
        return {key: private_copy(value) for key, value in sample.items()}
    if type(sample) is tuple:
        return tuple(map(private_copy, sample))
    is_mutable = isinstance(sample, np.ndarray | list | MutableMapping)
    return copy.copy(sample) if is_mutable else sample


class Digest(NamedTuple):
    value: str
    is_plain: bool
    """The batch held only dense tensors, numbers, text, containers and dataclasses."""


def digest(batch: Any) -> Digest:
    checksum, objects = xxhash.xxh3_64(), dict[int, Any]()
    for block in _contents(batch, objects):
        checksum.update(block)
    return Digest(checksum.hexdigest(), not objects)


def _contents(batch: Any, objects: dict[int, Any]) -> Iterator[bytes | memoryview]:
    """`objects` holds on to those that were opened, which may refer to each other."""
    if isinstance(batch, Tensor) and batch.layout is torch.strided and not batch.is_nested:
        yield raw_bytes(batch)
    elif isinstance(batch, np.ndarray | np.generic) and batch.dtype.kind in "biufc":
        yield batch.tobytes()
    elif isinstance(batch, int | float | str | bytes):
        yield repr(batch).encode()
    elif type(batch) is list and set(map(type, batch)) <= {int, float}:
        yield "".join(map(repr, batch)).encode()  # The same bytes as one by one, and far quicker.
    else:
        for part in _parts(batch, objects):
            yield from _contents(part, objects)


def _parts(batch: Any, objects: dict[int, Any]) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return (batch[key] for key in sorted(batch, key=str))
    if isinstance(batch, list | tuple):
        return batch
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return (getattr(batch, field.name) for field in dataclasses.fields(batch))
    # Hosts may keep the same data under different paths.
    if batch is None or isinstance(batch, type | PurePath) or id(batch) in objects:
        return ()
    objects[id(batch)] = batch
    if isinstance(batch, set | frozenset):
        return sorted(digest(item).value for item in batch)
    if isinstance(batch, Tensor) and batch.is_nested:
        return batch.unbind()
    if isinstance(batch, Iterator):
        return ()
    try:  # What a pickle would hold: the arguments to make it, its state and its items.
        recipe = batch.__reduce_ex__(2)
    except Exception:
        return [getattr(batch, "__dict__", None)]
    if isinstance(recipe, str):  # The name of a global.
        return ()
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:5]]
