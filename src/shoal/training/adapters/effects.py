"""What a batch does to the attributes of a trainer, a module or a callback.

Only one replica computes a batch, and it may have to do so again. So the changes are undone and
recorded, and every replica then makes those of all the batches, in order.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from torch import Tensor

from shoal.training.adapters.inspection import find_counters
from shoal.training.data.batches import map_tensors
from shoal.training.state.attributes import Held, is_portable

Path = tuple[Any, ...]
"""The owner's number, an attribute's name, and then the keys into dicts."""
Change = tuple[Literal["create", "extend", "add", "set"], Path, Any]

_DEPTH = 4
_COPIED_ITEMS = 1024
"""Of a longer list or dict, only growth is seen."""
_NUMBERS = (int, float, Tensor, np.ndarray, np.number)
_ABSENT = object()


class Effects:
    def __init__(self, owners: Iterable[object], ignoring: Collection[str]) -> None:
        self._owners, self._ignoring = list(owners), frozenset(ignoring)
        self._counters = [find_counters(type(owner)) for owner in self._owners]
        self._copies: dict[Path, Held] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Change]]:
        """The list is filled on the way out."""
        changes: list[Change] = []
        openings = [self._open(vars(owner), (n,)) for n, owner in enumerate(self._owners)]
        yield changes
        for number, (owner, opening) in enumerate(zip(self._owners, openings, strict=True)):
            changes += self._undo(vars(owner), opening, (number,))

    def apply(self, changes: Iterable[Change]) -> None:
        for kind, (number, *keys, key), value in changes:
            table = vars(self._owners[number])
            for outer in keys:
                table = table[outer]
            if kind == "create":
                table.setdefault(key, value)
            elif kind == "extend":
                table.setdefault(key, []).extend(value)
            else:
                table[key] = table.get(key, 0) + value if kind == "add" else value

    def _open(self, value: Any, path: Path) -> Any:
        """What it takes to see a change to `value`, and to undo it."""
        if isinstance(value, dict) and len(path) < _DEPTH:
            items = value.items() if len(value) <= _COPIED_ITEMS else ()
            return len(value), {
                key: (item, self._open(item, (*path, key)))
                for key, item in items
                if len(path) > 1 or key not in self._ignoring
            }
        if isinstance(value, list):
            return len(value), value[:] if len(value) <= _COPIED_ITEMS else None
        if not isinstance(value, Tensor | np.ndarray | deque | set):
            return None
        held = self._copies.get(path)
        if not (held and held.value is value and held.is_intact(thorough=False)):
            held = self._copies[path] = Held(value, is_buffer=False)
        return held

    def _undo(self, value: Any, opening: Any, path: Path) -> Iterator[Change]:
        """Of an object that is still in its place."""
        if isinstance(opening, Held):
            if not opening.is_intact(thorough=False):
                new = Held(value, is_buffer=False).copy
                opening.repair()
                yield self._replacement(path, value, new)
        elif isinstance(value, list):
            yield from _undo_list(value, opening[0], opening[1], path)
        elif opening:
            yield from self._undo_dict(value, opening[0], opening[1], path)

    def _undo_dict(
        self, table: dict[Any, Any], length: int, items: dict[Any, Any], path: Path
    ) -> Iterator[Change]:
        recent = itertools.islice(table, length if length > _COPIED_ITEMS else 0, None)
        added = [k for k in recent if k not in items and (len(path) > 1 or k not in self._ignoring)]
        for key, (old, opening) in items.items():
            yield from self._undo(old, opening, (*path, key)) if table.get(key) is old else ()
            # What is not plain data stays, as this process's own cache.
            if (new := table.get(key, _ABSENT)) is not old and (new is _ABSENT or is_portable(new)):
                table[key] = old
                yield self._replacement((*path, key), old, None if new is _ABSENT else new)
        for key in added:
            new, place = table[key], (*path, key)
            if isinstance(new, list):
                yield "extend", place, _detached(table.pop(key))
            elif isinstance(new, dict) and is_portable(new):
                inner = list(self._undo_dict(table.pop(key), 0, {}, place))
                yield from (("create", place, new), *inner)
            elif is_portable(new):
                yield self._replacement(place, 0, table.pop(key))

    def _replacement(self, path: Path, old: Any, new: Any) -> Change:
        is_a_sum = isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS)
        if is_a_sum and _is_counted(self._counters[path[0]], path[1:]):
            return "add", path, _detached(new - old)
        return "set", path, _detached(new)


def find_contested(batches: Iterable[list[Change]]) -> str | None:
    """An attribute that several batches set. Each may have meant to build on the last one's, as in
    `self.best = max(self.best, x)` or `self.seen = self.seen + 4`, unless it is the same word."""
    values: dict[Path, Any] = {}
    for kind, path, value in itertools.chain.from_iterable(batches):
        if kind == "set":
            is_a_word = value is None or isinstance(value, bool | str)
            if path in values and not (is_a_word and _is_alike(values[path], value)):
                return str(path[1])
            values[path] = value
    return None


def of_another_device(changes: list[Change], summed: Collection[str] = ()) -> list[Change]:
    """In training, values and counters are those of the first virtual device, as under DDP they
    are rank 0's. So a count of steps does not run faster than it does there."""
    return [c for c in changes if c[0] in ("create", "extend") or c[1][1] in summed]


def _undo_list(
    items: list[Any], length: int, old: list[Any] | None, path: Path
) -> Iterator[Change]:
    if old is not None and (len(items) < length or any(map(_differ, items, old))):
        yield "set", path, _detached(items)
        items[:] = old
    elif len(items) > length:
        yield "extend", path, _detached(items[length:])
        del items[length:]


def _is_counted(counters: dict[Path, bool], target: Path) -> bool:
    if len(target) == 1:  # A tensor counts if any of its entries does.
        return any(is_added_to for known, is_added_to in counters.items() if known[:1] == target)
    return counters.get(target[:2], counters.get(target[:1], False))


def _is_alike(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other


def _differ(one: object, other: object) -> bool:
    return one is not other


def _detached(value: Any) -> Any:
    return map_tensors(value, Tensor.detach, "grad_fn")
