"""What hooks change in the training data, as in a curriculum: those at an epoch's start and end,
and those after an evaluation.

A process that arrives later has not run those hooks, and a loader process has a copy of the data
from before them.
"""

import contextlib
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.training.core.feed import Feed
from shoal.training.data.inputs import Data
from shoal.training.state.attributes import is_portable
from shoal.training.state.marks import Identities, is_dense, mark
from shoal.training.state.tensors import raw_bytes

_DEPTH, _ITEMS = 5, 16
_NOT_DATA = frozenset(("Trainer", "TrainerState", "LightningModule", "Logger"))
"""A dataset may refer to these, whose attributes the framework itself changes."""
_CURE = "let the dataset do that in a set_epoch method, which every process calls"
_HASHED_BYTES = 64 << 20
"""Of a larger array, only some values are compared."""

_Values = dict[str, tuple[Any, bool]]
"""By path, a value, and whether it was changed in place, where the script may hold it too."""


class DataAttributes:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._in_place: dict[str, bool] = {}
        """For each path that has changed."""
        self._adopted: _Values = {}

    @contextlib.contextmanager
    def watching(self, feed: Feed, hook: str) -> Iterator[None]:
        holders = self._holders()
        before = {path: _Opening(value) for path, value in _read(holders).items()}
        yield
        for path, value in _read(holders).items():
            opening = before.get(path) or _Opening(None)
            if opening.is_as(value):
                continue
            if not is_portable(value):
                if opening.value is None and not (callable(value) or isinstance(value, list)):
                    continue  # A file, say, that has been opened on first use.
                raise UsageError(f"{hook} changes {path}, which is not plain data; {_CURE}")
            if self._data.is_a_stream and path.startswith("dataset"):
                raise UsageError(f"{hook} changes {path}, and the stream is open; {_CURE}")
            self._in_place[path] = self._in_place.get(path, True) and value is opening.value
            feed.close()  # Its loader processes start again.

    def values(self) -> _Values:
        found = _read(self._holders()) if self._in_place else {}
        return {path: (found[path], how) for path, how in self._in_place.items() if path in found}

    def adopt(self, values: _Values) -> None:
        self._in_place |= {path: in_place for path, (_, in_place) in values.items()}
        self._adopted = values
        self._write(values)

    def begin_step(self, feed: Feed, *, begins_epoch: bool) -> None:
        """The feed has called `set_epoch` since, which in mid-epoch came before the hooks."""
        adopted, self._adopted = self._adopted, {}
        if adopted:
            self._write({} if begins_epoch else adopted)
            feed.close()

    def _write(self, values: _Values) -> None:
        holders = self._holders() if values else {}
        for path, (value, in_place) in values.items():
            holder, _, name = path.rpartition(".")
            if holder not in holders:
                raise UsageError(f"the job has changed {path}, which this script's data lacks")
            table = vars(holders[holder])
            if not (in_place and _refill(table.get(name), value)):
                table[name] = value

    def _holders(self) -> dict[str, object]:
        found: dict[str, object] = {}
        level = {"dataset": self._data.dataset, "collate_fn": self._data.collate}
        for _ in range(_DEPTH):
            deeper: dict[str, Any] = {}
            for path, item in level.items():
                value = item.__self__ if isinstance(item, MethodType) else item
                if isinstance(value, list | tuple) and len(value) <= _ITEMS:
                    deeper |= {f"{path}[{index}]": part for index, part in enumerate(value)}
                elif _holds_data(value) and all(value is not known for known in found.values()):
                    found[path] = value
                    deeper |= {f"{path}.{name}": part for name, part in vars(value).items()}
            level = deeper
        return found


def _read(holders: dict[str, object]) -> dict[str, Any]:
    return {
        f"{path}.{name}": value
        for path, holder in holders.items()
        for name, value in vars(holder).items()
    }


def _holds_data(value: object) -> bool:
    if isinstance(value, Tensor | type | FunctionType | ModuleType):
        return False
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return False
    return hasattr(value, "__dict__") and _NOT_DATA.isdisjoint(
        kind.__name__ for kind in type(value).__mro__
    )


class _Opening:
    """A value as a hook found it."""

    def __init__(self, value: Any) -> None:
        self.value, self._mark = value, _mark(value)
        items = [value.values()] if isinstance(value, dict) else []
        self._items = Identities([value] if isinstance(value, list | set) else items)

    def is_as(self, value: Any) -> bool:
        if value is not self.value:
            is_a_scalar = type(value) is type(self.value) and isinstance(value, int | float | str)
            return is_a_scalar and value == self.value
        return not self._items.have_changed() and _mark(value) == self._mark


def _mark(value: Any) -> object:
    if isinstance(value, Tensor) and is_dense(value) and value.nbytes <= _HASHED_BYTES:
        return xxhash.xxh3_64_intdigest(raw_bytes(value))
    if type(value) is np.ndarray and value.nbytes <= _HASHED_BYTES:
        return xxhash.xxh3_64_intdigest(value.tobytes())
    return mark(value)


def _refill(old: Any, new: Any) -> bool:
    """Returns whether `old` could take the contents of `new`."""
    if isinstance(old, Tensor | np.ndarray) and old.shape == new.shape:
        old[...] = new
    elif isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict | set) and old is not new:
        old.clear()
        old.update(new)
    else:
        return False
    return True
