"""Puts what happens to a job into words: who joined or left, why, and what it cost."""

from shoal.common.control.messages import Mode
from shoal.common.job.status import Change
from shoal.common.job.term import Cause
from shoal.common.units import format_pause, plural
from shoal.controlplane.membership.actions import Announce
from shoal.controlplane.membership.failures import Death
from shoal.controlplane.membership.generations import Generation
from shoal.controlplane.membership.roster import LOST, Replica, Worker, name_some
from shoal.controlplane.membership.throughput import Throughput, useless_size_warning

_MOST_EVICTIONS = 20


class EventLog:
    def __init__(self) -> None:
        self.throughput = Throughput()
        self.non_finite_step: int | None = None
        self.evictions: list[str] = []
        self._entries: list[Announce] = []
        self._group: Generation | None = None
        self._held: Generation | None = None

    def take(self) -> list[Announce]:
        entries, self._entries = self._entries, []
        return entries

    def say(self, message: str | None, pause: float | None = None, change: Change = "") -> None:
        if message:
            self._entries.append(Announce(message, pause, change))

    def on_progress_report(self, replica: Replica) -> None:
        step = replica.progress.non_finite_step
        if step is not None and self.non_finite_step is None:
            self.non_finite_step = step
            self.say(f"the loss was NaN or infinite at step {step}", change="non-finite")
        if self._group and replica is self._group.members[0] and replica.progress.samples:
            self.say(self.throughput.observe(replica.progress))

    def on_death(self, death: Death, replaced_in: float | None) -> None:
        message = f"{death.worker} {death.cause}"
        if replaced_in is not None:
            message += f"; replacing it in {replaced_in:g} s" if replaced_in else "; replacing it"
        if death.exit and death.exit.stuck:
            message += f"\n{death.exit.stderr_tail}"
        # Where others train on, the failure is marked with the pause that follows.
        members = self._group.members if self._group else ()
        others_train_on = len(members) > 1 and any(member.holds_state for member in members)
        self.say(message, change="" if others_train_on else "failure")

    def on_eviction(self, worker: Worker, cause: str) -> None:
        """The others may have regrouped before this was known."""
        self.say(f"{worker.name} was refused: {cause}")
        self.evictions = [*self.evictions[1 - _MOST_EVICTIONS :], f"{worker.name}: {cause}"]

    def on_departure(self, worker: Worker) -> None:
        """A member's is told with the group that follows, since only then is the pause known."""
        if worker.leaving and not any(replica.has_trained for replica in worker.replicas.values()):
            self.say(f"{worker.name} {worker.leaving.words}")

    def on_hold(self, group: Generation, minimum: str) -> None:
        if group is not self._held and not group.members[0].worker.leaving:
            self.say(f"waiting for workers, with the state held: the job needs {minimum}")
        self._held = group

    def on_formation(self, group: Generation) -> None:
        before, self._group = self._group, group
        size, leader = len(group.members), group.members[0].status
        self.throughput.restart(size, leader.step)
        if self.non_finite_step is not None and leader.step <= self.non_finite_step:
            # The job may have gone back to a checkpoint, and with a mended script.
            self.non_finite_step = group.members[0].progress.non_finite_step
        if group.mode is Mode.STOP:
            leaving = list(dict.fromkeys(m.worker for m in group.members if m.worker.leaving))
            why = f"{name_some(leaving)} must leave: " if leaving else ""
            self.say(f"{why}stopping with a checkpoint", change="leave")
            return
        if before and before.members == group.members:
            return
        where = f"{plural(size, 'replica')} from step {leader.step}"
        stayed = [member for member in group.members if before and member in before.ranks]
        if before and stayed:
            pause = max(member.status.pause for member in stayed)
            changes = "; ".join(self._changes(before, group))
            gone = [member for member in before.members if member not in group.ranks]
            is_a_failure = any((m.worker.leaving or LOST).cause is Cause.LOSS for m in gone)
            change: Change = "failure" if is_a_failure else "leave" if gone else "join"
            self.say(f"{changes}: {where}, after a pause of {format_pause(pause)}", pause, change)
        else:
            self.say(f"training with {where}", change="join")
        self.say(useless_size_warning(size, leader.micro_batches))

    def _changes(self, before: Generation, after: Generation) -> list[str]:
        by_verb: dict[str, dict[Worker, None]] = {}
        for member in before.members:
            if member not in after.ranks:
                by_verb.setdefault((member.worker.leaving or LOST).words, {})[member.worker] = None
        for member in after.members:
            if member not in before.ranks:
                by_verb.setdefault("joined", {})[member.worker] = None
        return [
            f"{name_some(list(workers))} {verb.replace('was', 'were', len(workers) > 1)}"
            for verb, workers in by_verb.items()
        ]
