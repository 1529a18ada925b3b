"""State that outlasts a change of workers, and the loop that recovers it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from shoal.errors import UsageError
from shoal.horovod.common import basics, calls
from shoal.horovod.common.elastic_session import ElasticSession

P = ParamSpec("P")
T = TypeVar("T")

_session: ElasticSession | None = None


class State:
    """A subclass says how its values are saved, restored and synchronized."""

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run after each change, before the state is synchronized: on the surviving ranks,
        and on a newcomer whose rank or size is not the one that was forecast."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Mark the point that a failure goes back to, and let workers join and leave."""
        self.save()
        if _session:
            _session.on_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        if _session:
            _session.check_for_a_change()

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        pass

    def _export(self) -> dict[str, Any]:
        """The last commit, for a job that stops."""
        raise NotImplementedError

    def _import(self, commit: dict[str, Any]) -> None:
        raise NotImplementedError


class ObjectState(State):
    """Each keyword becomes an attribute. As in Horovod, a commit keeps a reference to its value,
    so what is changed in place, such as a list, is not rolled back."""

    def __init__(self, bcast_object: object = None, get_rank: object = None, **kwargs: Any) -> None:
        super().__init__()
        self._saved_state = kwargs
        vars(self).update(kwargs)

    def save(self) -> None:
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        vars(self).update(self._saved_state)

    def sync(self) -> None:
        own = {name: getattr(self, name) for name in self._saved_state}
        vars(self).update(calls.broadcast_object(own, name="state"))
        self.save()

    def _export(self) -> dict[str, Any]:
        return {"values": self._saved_state}

    def _import(self, commit: dict[str, Any]) -> None:
        self._saved_state = commit["values"]
        self.restore()


def run(func: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Decorates a function of a `State`. After each change of workers it is called anew, in the
    same process: with the state as it was, or after a failure, as it was last committed."""

    @functools.wraps(func)
    def recovering(state: State, /, *args: P.args, **kwargs: P.kwargs) -> T:
        global _session
        if not isinstance(state, State):
            raise UsageError(f"the first argument of {func.__name__} must be an elastic State")
        world = basics.world()
        if world.config is None:  # Under another launcher, or none, the ranks are fixed.
            state.sync()
            return func(state, *args, **kwargs)
        _session = _session or ElasticSession.begin(world)
        return _session.run(
            state, getattr(func, "__name__", ""), lambda: func(state, *args, **kwargs)
        )

    return recovering
