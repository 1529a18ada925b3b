"""Workers whose heartbeats have stopped: when the job goes on without them, and when for good."""

from shoal.common.job.spec import JobSpec
from shoal.controlplane.membership.event_log import EventLog
from shoal.controlplane.membership.exit_policy import ExitPolicy
from shoal.controlplane.membership.gangs import Gangs
from shoal.controlplane.membership.roster import Contact, Roster, Worker

WRITE_OFF_AFTER = 10
"""Liveness timeouts. A host that has died and one that is cut off look the same."""


class Silence:
    def __init__(
        self,
        spec: JobSpec,
        workers: Roster,
        gangs: Gangs,
        exit_policy: ExitPolicy,
        event_log: EventLog,
    ) -> None:
        self._spec, self._workers, self._gangs = spec, workers, gangs
        self._exit_policy, self._event_log = exit_policy, event_log

    def notice(self, now: float) -> None:
        for worker in self._workers.values():
            is_due = worker.is_connected or worker.is_inherited or self._spec.rendezvous
            is_late = now - worker.heard_at >= self._spec.liveness_timeout
            if is_due and is_late and worker.contact in (Contact.CONNECTED, Contact.EXPECTED):
                worker.contact = Contact.SILENT
                self._gangs.may_lack_a_member |= worker.is_inherited
                self._event_log.say(f"{worker.name} has been silent for too long")

    def write_off(self, now: float) -> list[Worker]:
        """Gives up the replicas of silent and refused workers, and returns the lost workers."""
        absent = [w for w in self._workers.values() if w.contact is Contact.SILENT or w.refusal]
        # If nobody else has the state, a frozen copy of it is worth waiting for.
        if absent and any(
            r.worker.is_present and (r.holds_state or not self._exit_policy.uses_shoal)
            for r in self._workers.replicas
        ):
            for worker in absent:
                for replica in worker.replicas.values():
                    replica.ended = True
        silent = (worker for worker in absent if worker.contact is Contact.SILENT)
        return [worker for worker in silent if self._is_lost(worker, now - worker.heard_at)]

    def _is_lost(self, worker: Worker, silent_for: float) -> bool:
        if not worker.holds_state and (worker.leaving or self._exit_policy.is_winding_up):
            return True
        patience = WRITE_OFF_AFTER * self._spec.liveness_timeout
        if worker.holds_state:
            patience = max(patience, self._spec.step_timeout)
        is_missed = bool(self._gangs.kept_size) and not worker.is_running  # Its gang waits for it.
        return (self._spec.backend != "local" or is_missed) and silent_for > patience
