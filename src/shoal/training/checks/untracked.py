"""Finding state that a loop changes, and that the script has not given to `run.track`.

A newcomer or a resumed job would lack it, and nothing else would show that: all replicas apply
the same sum, so they agree with each other while they differ from an undisturbed run.
"""

import weakref
from collections.abc import Iterator, Mapping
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


class Untracked:
    def __init__(self, state: TrackedState) -> None:
        self._state = state
        self._watched: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()
        """Modules and schedulers, each with its name and what it held."""
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, object]]
        self._optimizers = weakref.WeakKeyDictionary()
        """With the step in which each was first seen, and its settings then."""
        self._saved: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those whose state is in that of a tracked wrapper."""
        self._tracked: set[int] = set()

    def search(self, variables: Mapping[str, Any]) -> None:
        state, kinds = self._state, (nn.Module, LRScheduler, Optimizer)
        self._tracked = {*map(id, (*state.parts, *state.parameters.values()))}
        # A tracked object answers for the modules and schedulers in it.
        for name, obj in state.objects.items():
            holder = {name: dict(vars(obj)) if isinstance(obj, kinds) else obj}
            for found in (obj, *reach.find(holder, (nn.Module, LRScheduler), 3).values()):
                parts = found.modules() if isinstance(found, nn.Module) else ()
                self._tracked.update(map(id, (found, *parts)))
        nearby = reach.find(variables, kinds, reach.NEARBY, avoiding=(Dataset, DataLoader))
        for name, obj in nearby.items():
            if isinstance(obj, Optimizer):
                self._optimizers.setdefault(obj, (-1, _settings(obj)))
            elif id(obj) not in self._tracked and obj.__hash__ and obj not in self._watched:
                self._watched[obj] = name, self._read(obj)

    def check(self) -> None:
        for obj, (name, before) in list(self._watched.items()):
            now = self._read(obj)
            if not (same_bits(before, now) if isinstance(obj, nn.Module) else before == now):
                _refuse(f"{name}, a {type(obj).__name__},")

    def after_step_of(self, optimizer: Optimizer, step: int) -> None:
        if self._state.holds(optimizer) or optimizer in self._saved:
            return
        first_seen, settings = self._optimizers.setdefault(optimizer, (step, _settings(optimizer)))
        are_tracked = [id(p) in self._tracked for p in optimizers.parameters_of(optimizer)]
        if first_seen == step and not any(are_tracked):
            return  # It may serve within this step only, to fit a probe say.
        state = [v for of_one in optimizer.state.values() for v in of_one.values() if v is not None]
        if state and self._are_saved([value for value in state if isinstance(value, Tensor)]):
            self._saved.add(optimizer)
        elif state or settings != _settings(optimizer) or not all(are_tracked):
            _refuse(f"the {type(optimizer).__name__} that has just stepped")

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
        f"{what} changes during the loop and is not tracked, so newcomers and checkpoints would "
        "lack its state; add it to run.track(...), or build it anew in each step that uses it"
    )
