"""Finding state that a loop changes, and that the script has not given to `run.track`.

A newcomer or a resumed job would lack it, and nothing else would show that: all replicas apply
the same sum, so they agree with each other while they differ from an undisturbed run.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from shoal.errors import UsageError
from shoal.training.state import optimizers, reach
from shoal.training.state.marks import is_dense, mark, same_bits, sample
from shoal.training.state.snapshot import Snapshot
from shoal.training.state.tracked import TrackedState

_WATCHED_TENSORS = 32
"""Of one module."""


@dataclass
class _Watch:
    name: str
    held: Any
    changes_between_loops: int = 0


class Untracked:
    def __init__(self, state: TrackedState) -> None:
        self._state = state
        self._watched = weakref.WeakKeyDictionary[Any, _Watch]()
        """Modules and schedulers."""
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, tuple[int | None, object]]()
        """With the step that made each, if a step did, and its settings at first."""
        self._saved = weakref.WeakSet[Optimizer]()
        """Those whose state is in that of a tracked wrapper."""
        self._tracked: set[int] = set()
        self._bindings: dict[str, int] = {}
        """The objects that some of the script's variables must keep naming."""

    def begin_loop(self, *, is_first: bool) -> None:
        self._optimizers.clear()
        self.search(None)
        for obj, watch in list(self._watched.items()):
            if id(obj) in self._tracked:
                del self._watched[obj]
            elif self._has_changed(obj, watch):
                # Once may be set-up, which a newcomer repeats. Again is an average, or the like.
                watch.changes_between_loops += 1
                if watch.changes_between_loops > 1:
                    _refuse(f"{watch.name}, a {type(obj).__name__},")
        # In a later loop, an untracked module may be a scratch copy that an earlier one has left.
        self._bindings = {
            name: id(value)
            for name, value in reach.callers_variables().items()
            if self._state.holds(value)
            or (
                is_first
                and issubclass(type(value), nn.Module)
                and id(value) not in self._tracked
                and self._read(value)
            )
        }

    def search(self, step: int | None) -> None:
        state, kinds = self._state, (nn.Module, LRScheduler, Optimizer)
        self._tracked = {*map(id, (*state.parts, *state.parameters.values()))}
        # A tracked object answers for the modules and schedulers in it.
        carried = state.framework.modules() if state.framework else {}
        for name, obj in (state.objects | carried).items():
            holder = {name: dict(vars(obj)) if isinstance(obj, kinds) else obj}
            for found in (obj, *reach.find(holder, (nn.Module, LRScheduler), 3).values()):
                parts = found.modules() if isinstance(found, nn.Module) else ()
                self._tracked.update(map(id, (found, *parts)))
        variables = reach.script_variables()
        nearby = reach.find(variables, kinds, reach.NEARBY, avoiding=(Dataset, DataLoader))
        for name, obj in nearby.items():
            if isinstance(obj, Optimizer):
                self._optimizers.setdefault(obj, (step, _settings(obj)))
            elif id(obj) not in self._tracked and obj.__hash__ and obj not in self._watched:
                self._watched[obj] = _Watch(name, self._read(obj))

    def check(self) -> None:
        for obj, watch in list(self._watched.items()):
            if self._has_changed(obj, watch):
                _refuse(f"{watch.name}, a {type(obj).__name__},")
        variables = reach.callers_variables()
        for name, identity in self._bindings.items():
            value = variables.get(name)
            if id(value) != identity and self._is_like_state(value):
                raise UsageError(
                    f"{name} was bound to a new {type(value).__name__} during the loop, which "
                    "newcomers and checkpoints would lack; track the old one, and change it in "
                    "place, with load_state_dict or update"
                )

    def after_step_of(self, optimizer: Optimizer, step: int) -> None:
        if self._state.holds(optimizer) or optimizer in self._saved:
            return
        made_in, settings = self._optimizers.setdefault(optimizer, (step, _settings(optimizer)))
        are_tracked = [id(p) in self._tracked for p in optimizers.parameters_of(optimizer)]
        if made_in == step and not any(are_tracked):
            return  # It may serve within this step only, to fit a probe say.
        state = [v for of_one in optimizer.state.values() for v in of_one.values() if v is not None]
        is_plain = made_in in (None, step) and settings == _settings(optimizer) and all(are_tracked)
        if state and self._are_saved([value for value in state if isinstance(value, Tensor)]):
            self._saved.add(optimizer)
        elif state or not is_plain:
            _refuse(f"the {type(optimizer).__name__} that has just stepped")

    def _is_like_state(self, value: object) -> bool:
        """A name may be reused, for a tracked object or a compiled wrapper of one too."""
        is_a_kind = type(value) is dict or hasattr(type(value), "load_state_dict")
        if not is_a_kind or id(value) in self._tracked:
            return False
        return not isinstance(value, nn.Module) or bool(self._read(value))

    def _has_changed(self, obj: Any, watch: _Watch) -> bool:
        before, watch.held = watch.held, self._read(obj)
        return (
            not same_bits(before, watch.held)
            if isinstance(obj, nn.Module)
            else bool(before != watch.held)
        )

    def _are_saved(self, tensors: list[Tensor]) -> bool:
        ours = Snapshot.of({"": tensors}, {}).tensor_digests()
        return bool(ours) and set(ours) <= set(self._state.snapshot().tensor_digests())

    def _read(self, obj: Any) -> Any:
        if not isinstance(obj, nn.Module):
            return getattr(obj, "last_epoch", None)
        tensors = list(self._tensors_of(obj))
        chosen = tensors[:: -(-len(tensors) // _WATCHED_TENSORS) or 1]
        return (
            [torch.cat([sample(t).to(chosen[0].device).float() for t in chosen])] if chosen else []
        )

    def _tensors_of(self, module: nn.Module) -> Iterator[Tensor]:
        """Not a norm layer's statistics, which change only in a mode that does not use them."""
        for part in module.modules():
            if id(part) in self._tracked:
                continue
            skipped = (
                part._buffers if isinstance(part, _NormBase) else part._non_persistent_buffers_set
            )
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                is_own = (
                    tensor is not None and name not in skipped and id(tensor) not in self._tracked
                )
                if tensor is not None and is_own and is_dense(tensor) and not tensor.is_complex():
                    yield tensor


def _settings(optimizer: Optimizer) -> object:
    return mark([{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups])


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} changes during training and is not tracked, so newcomers and checkpoints would "
        "lack its state; add it to run.track(...) before the loop. To bring in a new one half way, "
        "end the loop and begin another. A scratch copy needs a new deepcopy each time"
    )
