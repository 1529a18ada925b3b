"""A framework's state besides the model and the optimizer, for newcomers and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from shoal.errors import UsageError
from shoal.training.adapters.data_attributes import DataAttributes
from shoal.training.adapters.inspection import depends_on_the_rank
from shoal.training.data.inputs import Data
from shoal.training.state import codec, reach
from shoal.training.state.helpers import Helper, may_hold_state, mirrors
from shoal.training.state.marks import mark
from shoal.training.state.tracked import TrackedState


class _Owner(Helper):
    """With the attributes of the helpers that it holds, and the entries of its `hparams`."""

    def __init__(self, obj: object, ignoring: Collection[str], owners: Collection[object]) -> None:
        super().__init__(obj, ignoring)
        self._owners = set(map(id, owners))

    def lacks_the_holder_of(self, name: str) -> bool:
        return "." in name and not self._place_of(name)[0]

    def _entries(self) -> dict[str, Any]:
        entries = {name: value for name, value in self.table.items() if name not in self._ignoring}
        return entries | {
            f"{name}.{key}": item
            for name, value in entries.items()
            for key, item in self._table_within(value).items()
            # In a helper, a flag or a name may stand for set-up that each process must do.
            if isinstance(key, str)
            and (isinstance(value, dict) or not isinstance(item, bool | str))
        }

    def _place_of(self, name: str) -> tuple[dict[str, Any], str]:
        holder, is_within, key = name.partition(".")
        return (
            (self._table_within(self.table.get(holder)), key) if is_within else (self.table, name)
        )

    def _table_within(self, value: Any) -> dict[Any, Any]:
        if isinstance(value, dict):
            return {} if codec.is_a_plain_container(value) else value
        is_a_helper = may_hold_state(value) and id(value) not in self._owners
        return reach.attributes_of(value) if is_a_helper else {}

    def _marks(self) -> dict[str, object]:
        """Flags count here, and so does any write to a tensor."""
        return {name: (mark(v), mark(v, by_value=True)) for name, v in self._entries().items()}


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
        every = {**owners, **self._callbacks}
        self._owners = {name: _Owner(obj, ignoring, every.values()) for name, obj in every.items()}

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
        """All but the weights and their averages."""
        state = self.state_dict()
        attributes = {
            owner: {k: v for k, v in values.items() if not self._is_like_the_weights(v)}
            for owner, values in state["attributes"].items()
        }
        return state | {"attributes": attributes, "weights": {}}

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": self.progress(),
            "attributes": {name: owner.values() for name, owner in self._owners.items()},
            "data": self.data.values(),
            "weights": {name: module.state_dict() for name, module in self.modules().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules = self.modules()
        for name, weights in state["weights"].items():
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
            for key, value in values.items():
                if self._owners[name].lacks_the_holder_of(key) and self._is_like_the_weights(value):
                    raise UsageError(
                        f"the job has {key} of the {name}, and this script has not built that "
                        "object; build it before the first step"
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

    def _is_like_the_weights(self, value: object) -> bool:
        return mirrors(value, {parameter.shape for parameter in self._tracked.parameters.values()})
