"""A user's request for another size, from its start to its answer."""

from shoal.common.job.term import Cause
from shoal.common.units import plural
from shoal.controlplane.membership import summary
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.roster import Worker, name_some
from shoal.errors import ShoalError, UsageError

_TRIES_TO_START = 3


class Resize:
    def __init__(self, core: Membership, size: int) -> None:
        self._core, self._size, self._name = core, size, core.spec.name
        if core.exit_policy.suspending or core.exit_policy.outcome:
            raise UsageError(f"job {self._name} is stopping")
        self._before = core.gangs.kept
        kept = self._before and self._before.changed_to(size)
        if core.spec.rendezvous and size > len(core.workers.lasting):
            raise UsageError(
                f"job {self._name} cannot start workers; run its command on another node to add one"
            )
        self._changed, core.gangs.kept = core.scale(size), kept
        core.event_log.say(f"scaling to {plural(size, 'worker')}" if self._changed else None)

    def is_decided(self, now: float) -> bool:
        hopeless = [bool(w.refusal or _keeps_dying(w)) for w in self._pending(now)]
        kept = self._core.gangs.kept  # Such a program takes all the newcomers, or none.
        if kept and (any(hopeless) or (kept.framework and kept.workers != self._size)):
            return True
        return bool(self._core.exit_policy.outcome) or all(hopeless)

    def conclude(self, now: float, timeout: float, remarks: dict[int, str]) -> None:
        """Withdraw the newcomers that have not joined, and raise if the size is not as asked."""
        late, gangs = self._pending(now), self._core.gangs
        if gangs.kept and gangs.kept.framework:  # It may have shown since the request.
            gangs.kept.changed_to(self._size)
        elif (
            late
            and self._before
            and self._before.workers < self._size == self._core.gangs.kept_size
        ):
            gangs.kept = self._before
        refused = next((worker for worker in self._changed if worker.refusal), None)
        if late and self._core.exit_policy.outcome:
            size = plural(self._size, "worker")
            raise ShoalError(f"job {self._name} ended before it had {size}")
        if late and not refused and all(worker.leaving for worker in late):
            raise ShoalError(
                f"{name_some(late)} had not left after {timeout:g} s, and will at the end of the "
                "current step"
            )
        dying = next(filter(_keeps_dying, late), None)
        self._core.withdraw(late)
        if refused and not refused.leaves_for(Cause.REMOVAL):
            raise ShoalError(f"{refused.name} was refused: {refused.refusal}")
        if late:
            reason = f"did not join within {timeout:g} s"
            reason += f" ({remark})" if (remark := remarks.get(late[0].attempt)) else ""
            raise ShoalError(
                f"{name_some(late)} {f'kept failing: it {dying.last_death}' if dying else reason}; "
                f"the job goes on without. See `shoal logs {self._name}`"
            )

    def _pending(self, now: float) -> list[Worker]:
        return [w for w in self._changed if not summary.is_settled(self._core, w, now)]


def _keeps_dying(worker: Worker) -> bool:
    return not worker.leaving and worker.crashes >= _TRIES_TO_START
