"""Objects that evidently serve the training, such as a hand-written schedule or a weight average.

Scripts seldom think of tracking them. So the numbers and tensors that a loop changes in them go to
newcomers and checkpoints all the same.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from shoal.training.state import reach
from shoal.training.state.attributes import is_portable, overwrite
from shoal.training.state.marks import mark
from shoal.training.state.names import Names

_OTHERS = (nn.Module, Optimizer, LRScheduler, GradScaler, Dataset, DataLoader)
"""These must be tracked if they change, or are data."""
_FIRST_ITEMS = 64
"""Of a container, in which a sharded tensor is looked for. It may be a long history."""


class Helper:
    """An object's attributes, of which those that a loop changes are carried."""

    def __init__(self, obj: object, ignoring: Collection[str] = ()) -> None:
        self.obj, self.table = obj, reach.attributes_of(obj)
        self.moved: set[str] = set()
        self._ignoring = ignoring
        self._opening: dict[str, object] | None = None

    def begin_loop(self) -> None:
        self._opening = self._marks()

    def end_loop(self) -> None:
        self.moved, self._opening = self.changed(), None

    def changed(self) -> set[str]:
        """In a loop. What the script does between loops, a newcomer does too."""
        if self._opening is None:
            return self.moved
        opening, entries = self._opening, self._entries()
        # A replica's processes must carry the same values, and each sees only its own rows change.
        return self.moved | {
            name
            for name, now in self._marks().items()
            if now != opening.get(name) or _is_sharded(entries[name])
        }

    def fingerprint(self) -> object:
        return mark({k: v for k, v in self.table.items() if k not in self._ignoring})

    def values(self) -> dict[str, Any]:
        entries = self._entries()
        names = sorted(self.changed() & entries.keys())
        return {name: entries[name] for name in names if is_portable(entries[name])}

    def adopt(self, values: Mapping[str, Any]) -> None:
        self.moved.update(values)
        for name, value in values.items():
            table, key = self._place_of(name)
            if not overwrite(table.get(key), value):
                table[key] = value

    def _entries(self) -> Mapping[str, Any]:
        return self.table

    def _place_of(self, name: str) -> tuple[dict[str, Any], str]:
        return self.table, name

    def _marks(self) -> dict[str, object]:
        # A flag or a name may stand for set-up that each process must do for itself.
        return {
            name: mark(value, by_value=True)
            for name, value in self.table.items()
            if isinstance(name, str) and not isinstance(value, bool | str | None)
        }


class Helpers:
    def __init__(self) -> None:
        self._found: dict[str, Helper] = {}
        """By the path from a variable."""
        self._tracked: set[int] = set()
        self._names = Names()

    def search(
        self,
        variables: Mapping[str, Any],
        tracked: Mapping[str, Any],
        parameters: Collection[Tensor],
    ) -> None:
        self._tracked = set(map(id, tracked.values()))
        served = {id(obj) for obj in tracked.values() if isinstance(obj, nn.Module | Optimizer)}
        shapes = {parameter.shape for parameter in parameters}
        # An optimizer's state_dict lacks what a subclass keeps in attributes.
        found = {
            name: obj
            for name, obj in tracked.items()
            if isinstance(obj, Optimizer) and reach.is_users(type(obj))
        }
        for path, obj in reach.everything(variables, 1, avoiding=_OTHERS).items():
            is_other = issubclass(type(obj), _OTHERS) or id(obj) in self._tracked
            if (
                not is_other
                and obj is not variables.get("self")
                and _is_a_helper(obj, served, shapes)
            ):
                found[f"${path}"] = obj
        known = {id(helper.obj): helper for helper in self._found.values()}
        self._found = {
            path: known.get(id(obj)) or Helper(obj)
            for path, obj in self._names.assign(found).items()
        }

    def begin_loop(self) -> None:
        for helper in self._found.values():
            helper.begin_loop()

    def end_loop(self) -> None:
        for helper in self._found.values():
            helper.end_loop()

    def release(self) -> None:
        """The script may want the memory back."""
        self._found = {path: helper for path, helper in self._found.items() if helper.moved}

    def fingerprint(self) -> object:
        return [helper.fingerprint() for helper in self._found.values()]

    def moved(self) -> dict[str, dict[str, Any]]:
        found = {
            path: {k: v for k, v in helper.values().items() if id(v) not in self._tracked}
            for path, helper in self._found.items()
        }
        return {path: values for path, values in found.items() if values}

    def adopt(self, moved: Mapping[str, Mapping[str, Any]]) -> None:
        for path in moved.keys() & self._found.keys():
            self._found[path].adopt(moved[path])


def may_hold_state(obj: object) -> bool:
    """Of an attribute of a framework's module or callback, such as a meter or a weight average."""
    kind = type(obj)
    is_stateful = hasattr(kind, "load_state_dict") or reach.is_users(kind)
    return is_stateful and not issubclass(kind, _OTHERS)


def _is_a_helper(obj: object, served: set[int], shapes: set[Any]) -> bool:
    if type(obj) is dict:
        return mirrors(obj, shapes)
    values = list(reach.attributes_of(obj).values())
    # One that runs the loop may skip work by what it remembers, which a newcomer has yet to do.
    if not values or any(map(reach.is_shoals, values)):
        return False
    return hasattr(type(obj), "load_state_dict") or any(
        id(value) in served or mirrors(value, shapes) for value in values
    )


def mirrors(value: object, shapes: set[Any]) -> bool:
    """Whether it holds tensors like the parameters."""
    items = _items_of(value)
    if not items or any(type(item) not in (Tensor, DTensor) for item in items):
        return False
    return 2 * len(shapes & {item.shape for item in items}) > len(shapes) > 1


def _is_sharded(value: object) -> bool:
    return DTensor in map(type, [value, *_items_of(value)[:_FIRST_ITEMS]])


def _items_of(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    return value if isinstance(value, list) else []
