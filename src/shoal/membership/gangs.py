"""Programs that are not on Shoal's loop, such as those on plain torch.distributed.

Their ranks are fixed at start, so they run as a gang: started together, and on any change stopped
and started again, as under torchrun. Every job begins this way, until a replica calls `shoal.join`.
"""

from shoal.job.spec import JobSpec
from shoal.membership.roster import FOUNDING_GRACE, Contact, Patience, Replica, Worker

_OVERDUE = 60.0


class Gangs:
    def __init__(self, spec: JobSpec) -> None:
        self._min_workers, self._max_workers = spec.min_workers, spec.max_workers
        self._workers_to_start = spec.habits.workers_to_start
        self._last_call = spec.rendezvous.last_call if spec.rendezvous else 0.0
        self._members: list[Worker] = []
        self.replicas: set[Replica] = set()
        """Those of the latest gang."""
        self._patience = Patience()
        self.is_stopping = False
        self.may_lack_a_member = False
        """A worker of an earlier coordinator's has not reported to this one."""
        self.started = 0

    @property
    def quorum(self) -> int:
        return max(self._min_workers, 0 if self.started else self._workers_to_start)

    def enrol(self, worker: Worker) -> None:
        """Count the worker's replicas, just launched or taken over, as part of the gang."""
        if worker.replicas:
            self.started = self.started or 1
            self._members.append(worker)
            self.replicas.update(worker.replicas.values())

    def advance(self, workers: list[Worker], now: float) -> list[Worker]:
        """The members of a gang to start now, if any."""
        staying = [worker for worker in workers if not worker.leaving]
        present = [worker for worker in staying if worker.is_present and not worker.is_warming]
        replicas = self.replicas
        self.is_stopping |= (
            any(replica.ended and not replica.finished for replica in replicas)
            or any(worker.leaving for worker in self._members)
            or (self.may_lack_a_member and not any(replica.finished for replica in replicas))
        )
        if self._members and not self.is_stopping:
            # Once a rank has finished, the program is ending, and has no use for a newcomer.
            if set(present) <= set(self._members) or any(r.finished for r in replicas):
                return []
            # Each restart costs work, so newcomers that are on their way are waited for.
            self.is_stopping = self._all_are_here(staying, now)
        if self._members and not (self.is_stopping and all(r.ended for r in replicas)):
            return []
        if len(present) < self.quorum or any(now < w.start_after for w in present):
            self._patience.reset()
            return []
        if not self._all_are_here(staying, now):
            return []
        self._members, self.replicas, self.is_stopping = [], set(), False
        self._patience.reset()
        self.may_lack_a_member = False
        self.started += 1
        return sorted(present, key=lambda worker: worker.index)

    def _all_are_here(self, staying: list[Worker], now: float) -> bool:
        has_room = not self.started and len(staying) < self._max_workers
        if has_room and not self._patience.has_lasted(self._last_call, now):
            return False
        return not any(_is_coming(w, now) for w in staying) or self._patience.has_lasted(
            FOUNDING_GRACE, now
        )


def _is_coming(worker: Worker, now: float) -> bool:
    """One that keeps failing, or has long been in a queue, is not worth a wait."""
    if worker.is_connected:
        return not worker.refusal and (worker.is_warming or not worker.admitted)
    is_overdue = worker.contact is Contact.EXPECTED and now - worker.heard_at > _OVERDUE
    return worker.contact is not Contact.SILENT and worker.crashes <= 1 and not is_overdue
