"""Programs that are not on Shoal's loop, such as those on plain torch.distributed.

Their ranks are fixed at start, so they run as a gang: started together, and on any change stopped
and started again, as under torchrun. Every job begins this way, until a replica calls `shoal.join`.

Unless the user gave a range, a gang keeps its size. Since it may yet turn out to be on Shoal's
loop, it can start before all its workers are there: it is told its full size, and its other ranks
start as they come.
"""

from shoal.common.control.messages import Traits
from shoal.common.job.spec import JobSpec
from shoal.common.job.term import KeptSize
from shoal.controlplane.membership.roster import START_GRACE, Contact, Replica, Worker
from shoal.controlplane.membership.timer import Timer

_OVERDUE = 60.0


class Gangs:
    def __init__(self, spec: JobSpec) -> None:
        self._min_workers, self._max_workers = spec.min_workers, spec.max_workers
        self._workers_to_start = spec.conventions.workers_to_start
        self._last_call = spec.rendezvous.last_call if spec.rendezvous else 0.0
        self._spec = spec
        self.wanted = 0
        """The size that the user last asked for."""
        self.kept: KeptSize | None = None
        self.members: list[Worker] = []
        self.size = 0
        """The workers that the latest gang was told of. 0 for one that was taken over."""
        self._master = ""
        self._waits_for_peers = False
        self.replicas: set[Replica] = set()
        """Those of the latest gang."""
        self._timer = Timer()
        self.is_stopping = False
        self.may_lack_a_member = False
        """A worker of an earlier coordinator's has not reported to this one."""
        self.started = 0

    @property
    def kept_size(self) -> int:
        """The workers that a plain program has at every start, or 0 if Shoal may choose."""
        return self.kept.workers if self.kept else 0

    @property
    def quorum(self) -> int:
        """The workers that must be present for a gang to start."""
        kept = self.kept
        if kept and (self._waits_for_peers or kept.framework):
            return kept.workers
        return max(self._min_workers, 0 if self.started else self._workers_to_start)

    @property
    def is_short(self) -> bool:
        """It was started before all its workers were there, and still lacks some."""
        return len(self.members) < self.size

    @property
    def has_finished(self) -> bool:
        return not self.is_short and all(replica.finished for replica in self.replicas)

    @property
    def needed(self) -> int:
        """The workers without which the job gets no further."""
        is_plain = self._waits_for_peers or any(replica.finished for replica in self.replicas)
        is_held_up = is_plain and (self.is_short or self.is_stopping)
        return self.kept.workers if self.kept and is_held_up else self._min_workers

    def observe(self, traits: Traits) -> bool:
        """Returns whether the program's framework has just fixed its size."""
        self._waits_for_peers |= traits.waits_for_peers
        if not traits.framework or (self.kept and self.kept.framework):
            return False
        workers = self.size or (self.kept.workers if self.kept else len(self.members))
        ranks = max(replica.placement.world_size for replica in self.replicas) if self.size else 0
        self.kept = KeptSize(workers, traits.framework, ranks)
        return True

    def enrol(self, worker: Worker) -> None:
        """Count the worker's replicas, just launched or taken over, as part of the gang."""
        if worker.replicas:
            self.started = self.started or 1
            self.members.append(worker)
            self.replicas.update(worker.replicas.values())

    def advance(self, workers: list[Worker], now: float) -> list[Worker]:
        """The workers to start now: those of a new gang, or those that a short one lacked."""
        staying = [worker for worker in workers if not worker.leaving]
        present = [worker for worker in staying if worker.is_present and not worker.is_warming]
        replicas, kept = self.replicas, self.kept_size
        if kept:
            members = set(self.members)
            present = sorted(present, key=lambda w: (w not in members, w.is_expiring))[:kept]
        self.is_stopping |= (
            any(replica.ended and not replica.finished for replica in replicas)
            or any(worker.leaving for worker in self.members)
            or (self.may_lack_a_member and not any(replica.finished for replica in replicas))
        )
        if self.members and self.is_short and not self.is_stopping:
            # One that waits for its peers would time out, and has done no work yet.
            is_outdated = (kept, self.members[0].host) != (self.size, self._master)
            self.is_stopping = is_outdated or self._waits_for_peers
            if not self.is_stopping:
                return [worker for worker in present if worker not in self.members]
        if self.members and not self.is_stopping:
            # Once a rank has finished, the program is ending, and has no use for a newcomer.
            if set(present) <= set(self.members) or any(r.finished for r in replicas):
                return []
            if len(present) < kept:
                return []
            # Each restart costs work, so newcomers that are on their way are waited for.
            self.is_stopping = self._all_are_here(staying, now)
        if self.members and not (self.is_stopping and all(r.ended for r in replicas)):
            return []
        is_changing = len(present) < kept and len(staying) < len(workers)
        if is_changing or len(present) < self.quorum or any(now < w.start_after for w in present):
            self._timer.reset()
            return []
        if not self._all_are_here(staying, now):
            return []
        if not (self.kept or self._spec.allows_any_size):
            lasting = sum(not worker.is_expiring for worker in staying)
            kept = max(lasting, 1, 0 if self._spec.takes_what_is_free else self.wanted)
            self.kept, present = KeptSize(kept), present[:kept]
        present.sort(key=lambda worker: worker.index)
        self.members, self.replicas, self.is_stopping = [], set(), False
        self.size, self._master = kept or len(present), present[0].host
        self._timer.reset()
        self.may_lack_a_member = False
        self.started += 1
        return present

    def _all_are_here(self, staying: list[Worker], now: float) -> bool:
        has_room = not self.started and len(staying) < self._max_workers
        if has_room and not self._timer.has_lasted(self._last_call, now):
            return False
        return not any(_is_coming(w, now) for w in staying) or self._timer.has_lasted(
            START_GRACE, now
        )


def _is_coming(worker: Worker, now: float) -> bool:
    """One that keeps failing, or has long been in a queue, is not worth a wait."""
    if worker.is_connected:
        return not worker.refusal and (worker.is_warming or not worker.admitted)
    is_overdue = worker.contact is Contact.EXPECTED and now - worker.heard_at > _OVERDUE
    return worker.contact is not Contact.SILENT and worker.crashes <= 1 and not is_overdue
