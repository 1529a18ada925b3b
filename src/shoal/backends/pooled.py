"""Workers that wait for their slots, on this machine or on named hosts."""

import time
from typing import Any

from shoal.backends.base import Backend, Demand, News, Recalled, Refill
from shoal.backends.pool.ledger import Ledger, SharedLedger
from shoal.backends.pool.policy import Claim, Slot, SlotGroup
from shoal.backends.pool.tenant import Tenant
from shoal.common.job.term import WorkerRecord
from shoal.errors import UsageError

_LOOK_EVERY = 0.25


class PooledBackend(Backend):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        is_shared = self._spec.is_pooled and self._shares_its_room()
        ledger = SharedLedger(self._folder.path.parents[1]) if is_shared else Ledger()
        self._tenant = Tenant(ledger, self._spec.name)
        self._arrival = self._folder.read_status().created_at
        self._demand = Demand(self._spec.workers, self._spec.workers, 0)
        self._recalled: set[int] = set()
        self._failed_groups: list[SlotGroup] = []
        """Where a worker was just lost. Its replacement goes elsewhere if it can."""
        self._looked_at = 0.0

    def _room(self) -> list[Slot]:
        """Every slot that the job could use, those that it prefers first."""
        raise NotImplementedError

    def _place(self, worker: WorkerRecord, group: SlotGroup) -> None:
        """Record the worker with its node and `slots`, and start it."""
        raise NotImplementedError

    def _shares_its_room(self) -> bool:
        """Whether the user's other jobs may want the same slots."""
        raise NotImplementedError

    def _knows_its_room(self) -> bool:
        return True

    def _groups_in_use(self) -> list[SlotGroup]:
        return [worker.slots for worker in self._workers.values() if worker.slots]

    @property
    def _is_elastic(self) -> bool:
        return self._spec.is_dynamic or (self._spec.autoscale and self._shares_its_room())

    @property
    def _follows_its_share(self) -> bool:
        may_follow = self._is_elastic or bool(self._spec.discovery_script)
        return may_follow and not self._demand.is_fixed

    @property
    def is_busy(self) -> bool:
        return bool(self._news)

    def on_demand(self, demand: Demand) -> None:
        if demand != self._demand or not self._tenant.is_known:
            self._demand = demand
            self._review()

    def capacity(self) -> int | None:
        # A job that has been running must not shrink because the pool is not yet read.
        share = len(self._tenant.share if self._tenant.is_known else self._workers)
        return share if self._follows_its_share else None

    def largest_size(self) -> int:
        return self._room_for_workers()

    def check_capacity(self, workers: int) -> None:
        if self._spec.is_dynamic and not self._demand.is_fixed:
            raise UsageError(
                f"job {self._spec.name} follows its share of the pool, and has no size to set"
            )

    def start(self, index: int, attempt: int) -> None:
        self._workers[attempt] = WorkerRecord(index, attempt)
        if self._failed_groups:
            self._review()
        self._place_the_waiting()

    def poll(self) -> list[News]:
        if time.monotonic() - self._looked_at >= _LOOK_EVERY:
            self._review()
        self._place_the_waiting()
        return super().poll()

    def remark(self, worker: WorkerRecord) -> str:
        return "" if worker.node else "no slot is free"

    def why_it_waits(self) -> str:
        is_short = any(not worker.node for worker in self._workers.values())
        return self._tenant.why_it_waits(self._claim()) if is_short else ""

    def _claim(self) -> Claim:
        spec, demand, follows = self._spec, self._demand, self._follows_its_share
        room, width = tuple(self._room()), spec.procs_per_worker
        size = min(demand.workers, self._room_for_workers())  # A host may have been lost.
        return Claim(
            job=spec.name,
            priority=spec.priority,
            arrival=self._arrival,
            room=room,
            width=width,
            least=min(spec.min_workers, max(self._room_for_workers(), 1)) if follows else size,
            most=max(demand.wanted, spec.min_workers) if follows else size,
            is_fixed=not follows,
            micro_batches=demand.micro_batches if self._is_elastic else 0,
        )

    def _room_for_workers(self) -> int:
        return len(self._room()) // self._spec.procs_per_worker

    def _review(self) -> None:
        if not self._knows_its_room():
            return
        tenant, before = self._tenant, (self._tenant.is_known, len(self._tenant.share))
        tenant.update(self._claim(), self._groups_in_use(), avoid=self._failed_groups)
        self._looked_at, self._failed_groups = time.monotonic(), []
        if not (self._follows_its_share and tenant.is_known):
            return
        share, room = set(tenant.share), set(self._room())
        displaced = [w for w in self.workers() if w.slots and w.slots not in share]
        for worker in (fresh := [w for w in displaced if w.attempt not in self._recalled]):
            self._recalled.add(worker.attempt)
            if room.issuperset(worker.slots):
                self._news.append(Recalled(worker, "gave way, as the job's share of the pool fell"))
        if fresh or before != (True, len(share)):
            self._news.append(Refill())

    def _place_the_waiting(self) -> None:
        if waiting := [worker for worker in self._workers.values() if not worker.node]:
            used = set(self._groups_in_use())
            free = [group for group in self._tenant.held if group not in used]
            for worker, group in zip(waiting, free, strict=False):
                self._place(worker, group)
