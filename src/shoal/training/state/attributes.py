"""What a module keeps outside its `state_dict`: non-persistent buffers, and plain attributes.

A cache cannot be told from state, so all of it is treated as buffers are. Every micro-batch sees
the step's opening values, and what micro-batch 0 leaves is kept. What has changed since the module
was tracked goes to newcomers and checkpoints.
"""

import weakref
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.training.state import codec
from shoal.training.state.marks import Identities, is_dense, mark, same_bits

Values = dict[str, tuple[bool, bool, Any]]
"""By name: whether it is a buffer, whether it was changed in place, and its value."""

_TORCHS_OWN = frozenset(vars(nn.Module()))
_MUTABLE = (Tensor, np.ndarray, list, dict, set, deque)
_COMPARED_BYTES = 1 << 14
_ACTIVATION_BYTES = 1 << 20
_ABSENT = object()


class Held:
    """An object, with a copy of its contents if those can change."""

    def __init__(self, value: Any, *, is_buffer: bool) -> None:
        self.value, self.is_buffer = value, is_buffer
        self.copy = _copy_of(value) if isinstance(value, _MUTABLE) else _ABSENT
        self._mark = mark(value) if self.copy is not _ABSENT else None

    def is_intact(self, *, thorough: bool) -> bool:
        value = self.value
        if self.copy is _ABSENT:
            return True
        if mark(value) != self._mark:
            return False
        # A write through `.data` shows only in the values.
        is_cheap = isinstance(value, Tensor) and value.is_cpu and value.nbytes <= _COMPARED_BYTES
        return not (is_cheap or thorough) or _are_equal(value, self.copy, unless_tensors=True)

    def repair(self) -> None:
        if not self.is_intact(thorough=True):
            overwrite(self.value, _copy_of(self.copy))
            self._mark = mark(self.value)


class _Part:
    """One module, without its children."""

    def __init__(self, module: nn.Module, *, only_buffers: bool) -> None:
        self.module, self._only_buffers = module, only_buffers
        self.opening: dict[str, Held] = {}
        self.moved: dict[str, bool] = {}
        """What has changed since tracking began, and whether always in place."""
        self._hold(self.current())

    @property
    def tables(self) -> list[dict[str, Any]]:
        buffers = self.module._buffers
        return [buffers] if self._only_buffers else [vars(self.module), buffers]

    def current(self) -> dict[str, Any]:
        module = self.module
        table = {} if self._only_buffers else vars(module)
        found = {name: value for name, value in table.items() if name not in _TORCHS_OWN}
        return found | {
            name: buffer
            for name, buffer in module._buffers.items()
            if name in module._non_persistent_buffers_set
        }

    def changes(self, *, thorough: bool) -> dict[str, bool]:
        """Since `remember`, and whether in place."""
        current, changed = self.current(), {}
        for name in {**self.opening, **current}:
            held, value = self.opening.get(name), current.get(name, _ABSENT)
            if held is None or held.value is not value:
                if not _is_activation(value):
                    changed[name] = False
            elif not held.is_intact(thorough=thorough or name in self.moved):
                changed[name] = True
        return changed

    def remember(self, *, thorough: bool) -> None:
        changed = self.changes(thorough=thorough)
        if self.values(changed).keys() == changed.keys():
            self.note(changed)
        self._hold(changed)

    def _hold(self, names: Collection[str]) -> None:
        current = self.current()
        for name in names:
            self.opening.pop(name, None)
            if name in current:
                self.opening[name] = Held(current[name], is_buffer=name in self.module._buffers)

    def note(self, changed: dict[str, bool]) -> None:
        for name, in_place in changed.items():
            self.moved[name] = in_place and self.moved.get(name, True)

    def differs(self, changed: Collection[str]) -> bool:
        """A layer that computes its weight anew in each pass often gets the same."""
        current = self.current()
        return not all(
            name in self.opening and _are_equal(current.get(name), self.opening[name].copy)
            for name in changed
        )

    def values(self, names: Mapping[str, bool]) -> Values:
        current = self.current()
        return {
            name: (name in self.module._buffers, in_place, current[name])
            for name, in_place in names.items()
            if is_portable(current.get(name, _ABSENT))
        }

    def restore(self, changed: Collection[str]) -> None:
        for name in changed:
            if held := self.opening.get(name):
                held.repair()
                self._put(name, held.value, is_buffer=held.is_buffer)
            else:
                delattr(self.module, name)

    def adopt(self, values: Values) -> None:
        current = self.current()
        for name, (is_buffer, in_place, value) in values.items():
            if not (in_place and overwrite(current.get(name), value)):
                self._put(name, value, is_buffer=is_buffer)
        self.note({name: in_place for name, (_, in_place, _) in values.items()})

    def _put(self, name: str, value: Any, *, is_buffer: bool) -> None:
        if is_buffer:
            vars(self.module).pop(name, None)
            self.module.register_buffer(name, value, persistent=False)
        else:
            vars(self.module)[name] = value


class Attributes:
    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}
        """By the module's path."""
        self.adapted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """An adapter looks after their plain attributes."""
        self._version = 0
        self._identities = Identities([])
        self._mutable: dict[str, _Part] = {}
        self._is_new = True
        """No micro-batch has been checked value by value."""

    def watch(self, models: Mapping[str, nn.Module], *, keep_others: bool) -> None:
        known = {id(part.module): part for part in self._parts.values()}
        seen: set[nn.Module] = set()
        self._parts = (self._parts if keep_others else {}) | {
            path: known.get(id(module)) or _Part(module, only_buffers=module in self.adapted)
            for name, model in models.items()
            for path, module in model.named_modules(seen, name)
            if not _is_a_metric(module)
        }
        self._is_new = True
        self._index_parts()

    def release(self, models: Collection[str]) -> None:
        """Lets go of the other modules that have nothing to carry, for the script to free."""
        self._parts = {
            path: part
            for path, part in self._parts.items()
            if part.moved or path.partition(".")[0] in models
        }
        self._index_parts()

    def remember(self) -> int:
        """Makes the present values the opening ones. Returns a version, which rises with them."""
        changed = self._changed()
        for path in changed:
            self._parts[path].remember(thorough=self._is_new)
        if changed:
            self._index_parts()
            self._version += 1
        return self._version

    def restore(self) -> dict[str, Values]:
        """Goes back to the opening values. Returns those that it replaced, by the module's path."""
        replaced, found = {}, self._changed()
        for path, changed in found.items():
            part = self._parts[path]
            values = part.values(part.moved | changed)
            if stuck := changed.keys() - values.keys():
                # Half of a cache cannot be put back, so all of it stays.
                _refuse_buffers(path, part.module, changed, min(stuck))
                part.remember(thorough=False)
                continue
            if part.differs(changed):
                replaced[path] = _copy_of(values)
            part.restore(changed)
        if found:
            self._index_parts()
        self._is_new = False
        return replaced

    def adopt(self, values: Mapping[str, Values]) -> None:
        for path, of_part in values.items():
            if path in self._parts:
                self._parts[path].adopt(of_part)

    def moved(self, models: Collection[str] | None) -> dict[str, Values]:
        """It only reads, so it may be called in the middle of a step."""
        changed, found = self._changed(), {}
        for path, part in self._parts.items():
            fresh = changed.get(path, {})
            if (part.moved or fresh) and (models is None or path.partition(".")[0] in models):
                is_whole = part.values(fresh).keys() == fresh.keys()
                found[path] = part.values(part.moved | fresh if is_whole else part.moved)
        return found

    def _changed(self) -> dict[str, dict[str, bool]]:
        suspects = self._parts if self._identities.have_changed() else self._mutable
        found = {path: part.changes(thorough=self._is_new) for path, part in suspects.items()}
        return {path: changed for path, changed in found.items() if changed}

    def _index_parts(self) -> None:
        self._identities = Identities(
            table.values() for part in self._parts.values() for table in part.tables
        )
        self._mutable = {
            path: part
            for path, part in self._parts.items()
            if any(held.copy is not _ABSENT for held in part.opening.values())
        }


def _refuse_buffers(path: str, module: nn.Module, changed: Collection[str], stuck: str) -> None:
    if buffers := [name for name in changed if name in module._buffers]:
        raise UsageError(
            f"the buffer {path}.{buffers[0]} changes in a forward pass, and cannot be kept alike "
            f"on all replicas, since {path}.{stuck} changes too and is not plain data; keep "
            "tensors, numbers or text in it"
        )


def _is_a_metric(module: nn.Module) -> bool:
    """It gathers what its own replica sees, and the weights do not depend on it."""
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)


def _is_activation(value: Any) -> bool:
    """Kept for a look at it, or for the rest of the same pass, and too large to send."""
    is_in_a_graph = isinstance(value, Tensor) and value.grad_fn is not None
    return is_in_a_graph and value.numel() * value.itemsize > _ACTIVATION_BYTES


def is_portable(value: Any) -> bool:
    return _tensors_in(value) is not None


def _tensors_in(value: Any) -> tuple[Any, list[Tensor]] | None:
    tensors: list[Tensor] = []

    def keep(_: codec.Path, tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    try:
        form = codec.encode(value, (), keep)
    except (UsageError, RecursionError):
        return None
    # A parameter is known by its identity, which a copy would lack.
    is_data = all(
        is_dense(t) and not (isinstance(t, nn.Parameter) or (t.requires_grad and t.is_leaf))
        for t in tensors
    )
    return (form, tensors) if is_data and not any(map(_is_activation, tensors)) else None


def _copy_of(value: Any) -> Any:
    if found := _tensors_in(value):
        return codec.decode(found[0], [tensor.detach().clone() for tensor in found[1]])
    return _ABSENT


def _are_equal(ours: Any, theirs: Any, *, unless_tensors: bool = False) -> bool:
    """Of two tensors. For anything else the answer is `unless_tensors`."""
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return unless_tensors
    return (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and same_bits([ours], [theirs])


def overwrite(target: Any, value: Any) -> bool:
    """False if `target` cannot hold `value`."""
    if type(target) is not type(value):
        return False
    if isinstance(target, Tensor):
        if (target.dtype, target.shape) == (value.dtype, value.shape):
            with torch.no_grad():
                target.copy_(value)
        else:
            target.data = value.to(target.device)
    elif isinstance(target, np.ndarray) and target.shape == value.shape:
        target[...] = value
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    else:
        return False
    return True
