"""A framework's state besides the model and the optimizer, for newcomers and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from shoal.errors import UsageError
from shoal.training.adapters.data_attributes import DataAttributes
from shoal.training.adapters.inspection import depends_on_the_rank
from shoal.training.data.inputs import Data
from shoal.training.state.helpers import Helper
from shoal.training.state.marks import mark
from shoal.training.state.tracked import TrackedState


class _Owner(Helper):
    def _marks(self) -> dict[str, object]:
        """Flags count here, and so does any write to a tensor."""
        return {
            name: (mark(value), mark(value, by_value=True))
            for name, value in self.table.items()
            if name not in self._ignoring
        }


class CarriedState(ABC):
    """The framework's own progress; the plain attributes that training changes in `owners` and
    in the `data`; and the modules that `callbacks` hold, such as an average of the weights."""

    def __init__(
        self,
        tracked: TrackedState,
        owners: Mapping[str, object],
        callbacks: Collection[object],
        ignoring: Collection[str],
        data: Data,
    ) -> None:
        self._tracked, self.data = tracked, DataAttributes(data)
        self._callbacks = {f"{type(c).__name__} {n}": c for n, c in enumerate(callbacks)}
        self._owners = {
            n: _Owner(obj, ignoring) for n, obj in {**owners, **self._callbacks}.items()
        }

    @abstractmethod
    def progress(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_progress(self, progress: dict[str, Any]) -> None: ...

    def begin_loop(self) -> None:
        for owner in self._owners.values():
            owner.begin_loop()

    def end_loop(self) -> None:
        for owner in self._owners.values():
            owner.end_loop()

    def summary(self) -> dict[str, Any]:
        """All but the weights."""
        attributes = {name: owner.values() for name, owner in self._owners.items()}
        return {"progress": self.progress(), "attributes": attributes, "data": self.data.values()}

    def state_dict(self) -> dict[str, Any]:
        weights = {name: module.state_dict() for name, module in self.modules().items()}
        return self.summary() | {"weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules = self.modules()
        for name, weights in state.get("weights", {}).items():
            if name not in modules:
                raise UsageError(
                    f"the job has the module {name}, and this script has not built it; let the "
                    "callback build it before the first step"
                )
            modules[name].load_state_dict(weights)
        for name, values in state["attributes"].items():
            if values and name not in self._owners:
                raise UsageError(
                    f"the job has the state of {name}, which this script lacks; keep the callbacks "
                    "in their order, and add new ones last"
                )
            if values:
                self._owners[name].adopt(values)
        self.data.adopt(state["data"])
        self.load_progress(state["progress"])

    def fingerprint(self) -> object:
        return [self._owners[name].fingerprint() for name in self._callbacks]

    def modules(self) -> dict[str, nn.Module]:
        found = {
            f"{name}.{key}": value
            for name, callback in self._callbacks.items()
            for key, value in vars(callback).items()
            if isinstance(value, nn.Module)
        }
        tracked = set(map(id, self._tracked.parts)) if found else set()
        return {name: module for name, module in found.items() if id(module) not in tracked}

    def repeat_on_the_leader(self, owner: object, hook: str, call: Callable[[], object]) -> None:
        """A hook for the start of training may open a file if it finds itself on the leader. So a
        new leader calls it again, and keeps only the attributes that were missing."""
        if not depends_on_the_rank(getattr(owner, hook)):
            return
        self.end_loop()
        before = {name: value for name, value in vars(owner).items() if value is not None}
        fingerprint = self._tracked.fingerprint()
        call()
        vars(owner).update(before)
        self.begin_loop()
        if self._tracked.fingerprint() != fingerprint:
            raise UsageError(
                f"{type(owner).__name__}.{hook} looks at the rank, so a new leader calls it again, "
                "but it also changes the model or the optimizer; do that in another callback"
            )
