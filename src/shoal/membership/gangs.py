"""Programs that are not on Shoal's loop, such as those on plain torch.distributed.

Their ranks are fixed at start, so they run as a gang: started together, and on any change stopped
and started again, as under torchrun. Every job begins this way, until a replica calls `shoal.join`.
"""

from shoal.membership.roster import FOUNDING_GRACE, Contact, Patience, Replica, Worker


class Gangs:
    def __init__(self, min_workers: int) -> None:
        self._min_workers = min_workers
        self._members: list[Worker] = []
        self.replicas: set[Replica] = set()
        """Those of the latest gang."""
        self._patience = Patience()
        self.is_stopping = False
        self.started = 0

    def enrol(self, worker: Worker) -> None:
        """Count the worker's replicas, just launched or taken over, as part of the gang."""
        if worker.replicas:
            self._members.append(worker)
            self.replicas.update(worker.replicas.values())

    def advance(self, workers: list[Worker], now: float) -> list[Worker]:
        """The members of a gang to start now, if any."""
        staying = [worker for worker in workers if not worker.leaving]
        present = [worker for worker in staying if worker.is_connected]
        replicas = self.replicas
        if any(replica.ended and not replica.finished for replica in replicas) or any(
            worker.leaving for worker in self._members
        ):
            self.is_stopping = True
        if self._members and not self.is_stopping:
            # Once a rank has finished, the program is ending, and has no use for a newcomer.
            if set(present) <= set(self._members) or any(r.finished for r in replicas):
                return []
            # Each restart costs work, so newcomers that are on their way are waited for.
            self.is_stopping = self._all_are_here(staying, now)
        if self._members and not (self.is_stopping and all(r.ended for r in replicas)):
            return []
        if len(present) < self._min_workers or any(now < w.start_after for w in present):
            self._patience.reset()
            return []
        if not self._all_are_here(staying, now):
            return []
        self._members, self.replicas, self.is_stopping = [], set(), False
        self._patience.reset()
        self.started += 1
        return present

    def _all_are_here(self, staying: list[Worker], now: float) -> bool:
        coming = any(worker.contact in (Contact.UNSTARTED, Contact.EXPECTED) for worker in staying)
        return not coming or self._patience.has_lasted(FOUNDING_GRACE, now)
