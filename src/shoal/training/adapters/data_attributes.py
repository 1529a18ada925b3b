"""What the hooks at an epoch's start and end change in the training data, as in a curriculum.

A process that arrives later has not run those hooks, and a loader process has a copy of the data
from before them.
"""

import contextlib
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.training.core.feed import Feed
from shoal.training.data.inputs import Data
from shoal.training.state.attributes import is_portable
from shoal.training.state.marks import mark

_DEPTH, _ITEMS = 5, 16
_NOT_DATA = frozenset(("Trainer", "TrainerState", "LightningModule", "Logger"))
"""A dataset may refer to these, whose attributes the framework itself changes."""
_CURE = "let the dataset do that in a set_epoch method, which every process calls"


class DataAttributes:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._changed: set[str] = set()
        self._adopted: dict[str, Any] = {}

    @contextlib.contextmanager
    def watching(self, feed: Feed, hook: str) -> Iterator[None]:
        before = {path: (value, mark(value)) for path, value in self._read().items()}
        yield
        changed = set()
        for path, value in self._read().items():
            old, was = before.get(path, (None, None))
            if value is old and mark(value) == was:
                continue
            if is_portable(value):
                changed |= {path} if value is old or not _is_same_scalar(old, value) else set()
            elif old is not None:  # If there was none, it has been opened on first use.
                raise UsageError(f"{hook} changes {path}, which is not plain data; {_CURE}")
        if changed and self._data.is_a_stream:
            raise UsageError(f"{hook} changes {min(changed)}, and the stream is open; {_CURE}")
        if changed:
            self._changed |= changed
            feed.close()  # Its loader processes start again.

    def values(self) -> dict[str, Any]:
        found = self._read() if self._changed else {}
        return {path: value for path, value in found.items() if path in self._changed}

    def adopt(self, values: dict[str, Any]) -> None:
        self._changed, self._adopted = self._changed | values.keys(), values
        self._write(values)

    def begin_step(self, feed: Feed, *, begins_epoch: bool) -> None:
        """The feed has called `set_epoch` since, which in mid-epoch came before the hooks."""
        adopted, self._adopted = self._adopted, {}
        if adopted:
            self._write({} if begins_epoch else adopted)
            feed.close()

    def _read(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value
            for path, holder in self._holders().items()
            for name, value in vars(holder).items()
        }

    def _write(self, values: dict[str, Any]) -> None:
        holders = self._holders() if values else {}
        for path, value in values.items():
            holder, _, name = path.rpartition(".")
            if holder not in holders:
                raise UsageError(f"the job has changed {path}, which this script's data lacks")
            vars(holders[holder])[name] = value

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


def _holds_data(value: object) -> bool:
    if isinstance(value, Tensor | type | FunctionType | ModuleType):
        return False
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return False
    return hasattr(value, "__dict__") and _NOT_DATA.isdisjoint(
        kind.__name__ for kind in type(value).__mro__
    )


def _is_same_scalar(old: object, new: object) -> bool:
    return type(old) is type(new) and isinstance(new, int | float | str) and old == new
