"""What each agent is told: the whole of what its worker should be doing."""

from collections.abc import Callable

from msgspec.structs import replace

from shoal.common.control.messages import Orders, ReplicaOrder, Shutdown
from shoal.controlplane.membership.actions import SendOrders
from shoal.controlplane.membership.admissions import Admissions
from shoal.controlplane.membership.generations import Generations
from shoal.controlplane.membership.roster import Replica, Roster, Worker
from shoal.controlplane.membership.serials import Serials
from shoal.errors import EXIT_DEPARTED


class OrderIssuer:
    def __init__(
        self,
        workers: Roster,
        generations: Generations,
        admissions: Admissions,
        serials: Serials,
        is_unwanted: Callable[[Replica], bool],
    ) -> None:
        self._workers, self._generations, self._admissions = workers, generations, admissions
        self._serials, self._is_unwanted = serials, is_unwanted

    def changes(self) -> list[SendOrders]:
        """For each worker whose orders are no longer those that it was sent last."""
        changes = []
        for worker in self._workers.values():
            if worker.is_connected and (orders := self._orders(worker)) != worker.orders:
                worker.orders = orders
                if isinstance(orders, Orders):
                    orders = replace(orders, serial=self._serials.take())
                changes.append(SendOrders(worker.index, orders))
        return changes

    def _orders(self, worker: Worker) -> Orders | Shutdown:
        if worker.leaving and not worker.is_running:
            return Shutdown(worker.leaving.words, 1 if worker.refusal else EXIT_DEPARTED)
        replicas = (self._order(worker.replicas.get(slot)) for slot in range(worker.slots))
        return Orders(0, tuple(replicas), self._admissions.probe_for(worker), worker.host)

    def _order(self, replica: Replica | None) -> ReplicaOrder:
        if replica is None:
            return ReplicaOrder()
        group = self._generations.current
        # One that has the state, or may be receiving it, goes between steps and needs no signal.
        involved = replica.has_trained or (group is not None and replica in group.ranks)
        return ReplicaOrder(
            launch=replica.launch,
            stop=replica.ended or (self._is_unwanted(replica) and not involved),
            placement=replica.placement,
            assignment=self._generations.assignment(replica),
        )
