"""Starting the workers and the replicas that a job lacks."""

from msgspec.structs import replace

from shoal.common.control.messages import Placement
from shoal.common.job.spec import JobSpec
from shoal.common.network import LOOPBACK
from shoal.common.units import plural
from shoal.controlplane.membership.actions import StartWorker
from shoal.controlplane.membership.event_log import EventLog
from shoal.controlplane.membership.exit_policy import ExitPolicy
from shoal.controlplane.membership.gangs import Gangs
from shoal.controlplane.membership.roster import Contact, Replica, Roster, Worker
from shoal.controlplane.membership.serials import Serials


class Launches:
    def __init__(
        self,
        spec: JobSpec,
        workers: Roster,
        gangs: Gangs,
        exit_policy: ExitPolicy,
        event_log: EventLog,
        serials: Serials,
    ) -> None:
        self._spec, self._workers, self._gangs = spec, workers, gangs
        self._exit_policy, self._event_log = exit_policy, event_log
        self._serials = serials
        self.own_host = LOOPBACK

    def learn_own_host(self, host: str) -> None:
        """Where other hosts find the coordinator's, and so the workers on it."""
        if not self._is_own_host_final():
            self.own_host = host
            for worker in self._workers.values():
                worker.host = worker.endpoint.host or host

    def _is_own_host_final(self) -> bool:
        return any(worker.admitted and worker.endpoint.host for worker in self._workers.values())

    def advance(self, now: float) -> list[StartWorker]:
        """A replica's launch is only recorded here. Its agent learns of it with its orders."""
        if self._exit_policy.is_winding_up:
            return []
        starts = []
        for worker in self._workers.staying:
            if worker.contact is Contact.UNSTARTED and now >= worker.start_after:
                worker.attempt, worker.contact = self._serials.take(), Contact.EXPECTED
                worker.heard_at = now
                starts.append(StartWorker(worker.index, worker.attempt))
        if self._exit_policy.uses_shoal:
            self._start_newcomers(now)
        else:
            self._start_gang(now)
        self._exit_policy.needed = self._gangs.needed
        return starts

    def _start_newcomers(self, now: float) -> None:
        places = [
            (worker, slot) for worker in self._workers.staying for slot in range(worker.slots)
        ]
        for place, (worker, slot) in enumerate(places):
            old = worker.replicas.get(slot)
            is_vacant = old is None or (old.ended and not old.finished)
            if is_vacant and worker.is_present and now >= worker.start_after:
                # Only a job's first replicas may take themselves for its leader before they join.
                rank = max(place, int(self._exit_policy.has_trained))
                self._launch(worker, slot, Placement(rank, max(len(places), rank + 1)), now)

    def _start_gang(self, now: float) -> None:
        gangs, restarts = self._gangs, self._exit_policy.failures.recoveries
        if not (starting := gangs.advance(list(self._workers.values()), now)):
            return
        members, rank = [*gangs.members, *starting], sum(w.slots for w in gangs.members)
        absent = (gangs.size - len(members)) * self._spec.replicas_per_worker
        size = sum(worker.slots for worker in members) + absent
        if gangs.kept and gangs.kept.ranks not in (0, size):
            self._exit_policy.fail(
                f"its {gangs.kept.framework} script began on {gangs.kept.ranks} processes, and "
                f"would miscount on {size}; give each node the --nproc-per-node that it had"
            )
            return
        master = members[0].host, members[0].endpoint.master_port
        for node, worker in enumerate(starting, start=len(gangs.members)):
            for slot in range(worker.slots):
                placement = Placement(rank, size, master, restarts, node, gangs.size)
                self._launch(worker, slot, placement, now)
                rank += 1
            gangs.enrol(worker)
        if members == starting and gangs.started > 1:
            where = plural(gangs.size, "worker")
            self._event_log.say(f"restarting the program on {where}", change="join")

    def _launch(self, worker: Worker, slot: int, placement: Placement, now: float) -> None:
        launch, recoveries = self._serials.take(), self._exit_policy.failures.recoveries
        is_final = bool(worker.endpoint.host) or self._is_own_host_final()
        placement = replace(placement, host=worker.host, is_host_final=is_final)
        worker.replicas[slot] = Replica(worker, slot, launch, placement, now, recoveries)
