"""Without a shared output folder, only some hosts have the job's furthest checkpoint."""

from shoal.common.job.spec import JobSpec
from shoal.common.job.term import Saved
from shoal.controlplane.membership.event_log import EventLog
from shoal.controlplane.membership.exit_policy import ExitPolicy
from shoal.controlplane.membership.roster import START_GRACE, Roster, Worker
from shoal.controlplane.membership.timer import Timer


class CheckpointSearch:
    def __init__(
        self, spec: JobSpec, workers: Roster, exit_policy: ExitPolicy, event_log: EventLog
    ) -> None:
        self.furthest: Saved | None = None
        self._spec, self._workers = spec, workers
        self._exit_policy, self._event_log = exit_policy, event_log
        self._timer = Timer()
        self._announced: Saved | None = None

    def observe(self, worker: Worker) -> None:
        if worker.saved > (self.furthest.position if self.furthest else (-1, -1)):
            self.furthest = Saved(worker.saved, worker.node, worker.shares_output)

    def advance(self, now: float) -> None:
        """A job that is about to start waits for a host that has it, and fails if none comes."""
        saved, replicas = self.furthest, self._workers.replicas
        ready = [r.worker for r in replicas if r.is_ready and r.worker.is_present]
        is_starting = ready and not (
            self._exit_policy.suspending or any(r.holds_state for r in replicas)
        )
        if not (saved and is_starting) or any(worker.saved >= saved.position for worker in ready):
            self._timer.reset()
            return
        has_waited = self._timer.has_lasted(START_GRACE, now)
        if any(w.node == saved.node or (saved.is_shared and w.shares_output) for w in ready):
            if has_waited:  # It was removed, and is not merely slow to show.
                self.furthest = None
                self.observe(max(ready, key=lambda worker: worker.saved))
            return
        where = f"the checkpoint of step {saved.position[0]} is only on {saved.node}"
        are_all_ready = set(ready) >= set(self._workers.staying)
        if saved != self._announced and are_all_ready:
            self._announced = saved
            self._event_log.say(f"waiting, since {where}")
        is_hopeless = has_waited and are_all_ready and not self._spec.rendezvous
        if is_hopeless or self._timer.has_lasted(self._spec.step_timeout, now):
            self._exit_policy.fail(
                f"{where}, which has no worker and does not share the output folder; run the job "
                "with that host, or copy the folder from there. To give that work up, remove "
                "checkpoints/elsewhere.json from the output folder"
            )
