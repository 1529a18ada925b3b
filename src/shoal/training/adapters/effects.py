"""What a batch does to the attributes of a trainer, a module or a callback.

Only one replica computes a batch, and it may have to do so again. So the changes are undone and
recorded, and every replica then makes those of all the batches, in order.
"""

import contextlib
import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from torch import Tensor

from shoal.training.adapters.assignments import Reads, find_counters, find_reads
from shoal.training.data.batches import map_tensors
from shoal.training.state import reach
from shoal.training.state.attributes import Held, is_portable
from shoal.training.state.helpers import may_hold_state

Path = tuple[Any, ...]
"""The owner's number, an attribute's name, and then the keys into dicts, lists and meters."""
Change = tuple[Literal["create", "extend", "add", "set", "edit", "build"], Path, Any]
"""An edit is any other change in place, and carries the whole of the changed object. A new
meter is no plain data, so a build carries nothing and cannot be applied."""

_DEPTH = 4
_COPIED_ITEMS = 1024
"""Of a longer list or dict, only growth is seen."""
_OPENED_ITEMS = 32
"""The items of a longer list are records, which stay as they are, unless they are lists too."""
_NUMBERS = (int, float, Tensor, np.ndarray, np.number)
_DATA = (*_NUMBERS, str, type(None), list, tuple, dict, deque, set)
_ABSENT = object()


class Effects:
    def __init__(self, owners: Iterable[object], ignoring: Collection[str]) -> None:
        self._owners, self._ignoring = list(owners), frozenset(ignoring)
        self._counters: Callable[[type], Any] = functools.cache(find_counters)
        self.reads_of: Callable[[type], dict[tuple[str, str], Reads]] = functools.cache(find_reads)
        self._copies: dict[Path, Held] = {}
        self._earlier: dict[Path, Held] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Change]]:
        """The list is filled on the way out."""
        changes: list[Change] = []
        self._earlier, self._copies = self._copies, {}
        openings = [self._open(vars(owner), (n,)) for n, owner in enumerate(self._owners)]
        self._earlier = {}
        yield changes
        for number, (owner, opening) in enumerate(zip(self._owners, openings, strict=True)):
            changes += self._undo(vars(owner), opening, (number,))

    def apply(self, changes: Iterable[Change]) -> None:
        for kind, (number, *keys, key), value in (c for c in changes if c[0] != "build"):
            table = vars(self._owners[number])
            for outer in keys:
                table = _table_of(table[outer])
            if kind in ("set", "edit") or (isinstance(table, dict) and key not in table):
                table[key] = list(value) if kind == "extend" else value
            elif kind == "extend":
                table[key].extend(value)
            elif kind == "add":
                table[key] = table[key] + value

    def _open(self, value: Any, path: Path) -> Any:
        """What it takes to see a change to `value`, and to undo it."""
        if len(path) < _DEPTH and _is_a_meter(value):
            value = vars(value)
        if isinstance(value, dict) and len(path) < _DEPTH:
            items = value.items() if len(value) <= _COPIED_ITEMS else ()
            return len(value), {
                key: (item, self._open(item, (*path, key)))
                for key, item in items
                if len(path) > 1 or key not in self._ignoring
            }
        if isinstance(value, list):
            old = value[:] if len(value) <= _COPIED_ITEMS else None
            nests = (
                old and len(path) < _DEPTH and (len(old) <= _OPENED_ITEMS or type(old[0]) is list)
            )
            inner = [self._open(item, (*path, n)) for n, item in enumerate(value)] if nests else []
            return len(value), old, inner
        if not isinstance(value, Tensor | np.ndarray | deque | set):
            return None
        held = self._earlier.get(path)
        if not (held and held.value is value and held.is_intact(thorough=False)):
            held = Held(value, is_buffer=False)
        self._copies[path] = held
        return held

    def _undo(self, value: Any, opening: Any, path: Path) -> Iterator[Change]:
        if isinstance(opening, Held):
            if not opening.is_intact(thorough=False):
                new = Held(value, is_buffer=False).copy
                opening.repair()
                yield self._replacement(path, value, new, "edit")
        elif isinstance(value, list):
            length, old, inner = opening
            own = self._undo_list(value, length, old, path)
            within = [
                c for n, each in enumerate(inner) for c in self._undo(old[n], each, (*path, n))
            ]
            yield from own if own and own[0][0] == "edit" else own + within
        elif opening:
            yield from self._undo_dict(_table_of(value), opening[0], opening[1], path)

    def _undo_dict(
        self, table: dict[Any, Any], length: int, items: dict[Any, Any], path: Path
    ) -> Iterator[Change]:
        recent = itertools.islice(table, length if length > _COPIED_ITEMS else 0, None)
        added = [k for k in recent if k not in items and (len(path) > 1 or k not in self._ignoring)]
        for key, (old, opening) in items.items():
            # Also if it has been replaced, since it is put back.
            within = list(self._undo(old, opening, (*path, key)))
            if (new := table.get(key, _ABSENT)) is old:
                yield from within
            # What is not plain data stays, as this process's own cache.
            elif new is _ABSENT or is_portable(new := _ordinary(new)):
                table[key] = old
                yield self._replacement((*path, key), old, None if new is _ABSENT else new)
            elif self._is_a_running_meter(new):
                table[key] = old
                yield "build", (*path, key), None
        for key in added:
            new, place = _ordinary(table[key]), (*path, key)
            if isinstance(new, list):
                yield "extend", place, _detached(table.pop(key))
            elif isinstance(new, dict) and is_portable(new):
                inner = list(self._undo_dict(table.pop(key), 0, {}, place))
                yield from (("create", place, new), *inner)
            elif is_portable(new):
                del table[key]
                yield self._replacement(place, 0, new)
            elif self._is_a_running_meter(new):
                del table[key]
                yield "build", place, None

    def _undo_list(
        self, items: list[Any], length: int, old: list[Any] | None, path: Path
    ) -> list[Change]:
        changes: list[Change] = []
        if old is not None and (len(items) < length or any(map(_differ, items, old))):
            changes = [
                self._replacement((*path, n), before, after)
                for n, (before, after) in enumerate(zip(old, items, strict=False))
                if before is not after
            ]
            if len(items) != length or any(kind != "add" for kind, _, _ in changes):
                changes = [("edit", path, _detached(items))]
            items[:] = old
        elif len(items) > length:
            changes = [("extend", path, _detached(items[length:]))]
            del items[length:]
        return changes

    def _is_a_running_meter(self, value: object) -> bool:
        """Unlike a record, it has a method that changes it."""
        return _is_a_meter(value) and bool(self.reads_of(type(value)))

    def _replacement(
        self, path: Path, old: Any, new: Any, otherwise: Literal["set", "edit"] = "set"
    ) -> Change:
        is_a_sum = isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS)
        if is_a_sum and self._is_a_counter(path):
            return "add", path, _detached(new - old)
        return otherwise, path, _detached(new)

    def _is_a_counter(self, path: Path) -> bool:
        holder, depth = self.holder_of(path)
        if isinstance(vars(holder).get(path[depth]), Counter):
            return True
        return _is_counted(self._counters(type(holder)), path[depth:])

    def holder_of(self, path: Path) -> tuple[object, int]:
        """The innermost object on the way, and where in the path the name of its attribute is."""
        place: Any = self._owners[path[0]]
        holder, depth = place, 1
        for number, key in enumerate(path[1:-1], start=2):
            table = _table_of(place)
            place = table.get(key, {}) if isinstance(table, dict) else table[key]
            if not isinstance(place, dict | list):
                holder, depth = place, number
        return holder, depth


def of_another_device(changes: list[Change], summed: Collection[str] = ()) -> list[Change]:
    """In training, values and counters are those of the first virtual device, as under DDP they
    are rank 0's. So a count of steps does not run faster than it does there."""
    return [c for c in changes if c[0] in ("create", "extend") or c[1][1] in summed]


def _is_a_meter(value: object) -> bool:
    """An object of the script's own that holds only data, such as a running mean."""
    if isinstance(value, (dict, list, type)) or not (table := reach.attributes_of(value)):
        return False
    holds_data = all(isinstance(item, _DATA) for item in table.values())
    return holds_data and reach.is_users(type(value)) and may_hold_state(value)


def _table_of(value: Any) -> Any:
    return value if isinstance(value, dict | list) else vars(value)


def _ordinary(value: Any) -> Any:
    """A tensor that was made in inference mode has no version, so no change to it would be seen."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def _is_counted(counters: dict[Path, bool], target: Path) -> bool:
    if len(target) == 1:  # A tensor counts if any of its entries does.
        return any(is_added_to for known, is_added_to in counters.items() if known[:1] == target)
    return counters.get(target[:2], counters.get(target[:1], False))


def _differ(one: object, other: object) -> bool:
    return one is not other


def _detached(value: Any) -> Any:
    return map_tensors(value, Tensor.detach, "grad_fn")
