"""One job's membership: events and the time go in, and `decide` says what to do."""

from collections.abc import Iterable

from msgspec.structs import replace

from shoal.control.messages import (
    Gauge,
    Mode,
    Orders,
    Phase,
    Placement,
    ReplicaOrder,
    ReplicaReport,
    WorkerReport,
)
from shoal.errors import EXIT_DEPARTED
from shoal.job.spec import JobSpec
from shoal.job.status import State
from shoal.membership.actions import Action, Finish, KillWorker, SendOrders, StartWorker
from shoal.membership.chronicle import Chronicle
from shoal.membership.failures import Death, Failures
from shoal.membership.gangs import Gangs
from shoal.membership.generations import Generations
from shoal.membership.roster import Contact, Replica, Worker, back_off, count_workers
from shoal.units import plural

HEALTHY_STRETCH = 5.0
"""A replica that trained this long clears its worker's record of crashes."""

MAX_STALLS = 20
NUMBERS_PER_TERM = 1 << 32
"""Generations and orders of a later coordinator outrank all those of an earlier one."""


class Membership:
    def __init__(self, spec: JobSpec, term: int = 0) -> None:
        self.spec = spec
        self.workers: dict[int, Worker] = {}
        self.generations = Generations(spec.min_workers, term * NUMBERS_PER_TERM)
        self.gangs = Gangs(spec.min_workers)
        self.chronicle = Chronicle()
        self.refusals: dict[Worker, str] = {}
        self.progress = Gauge()
        self.uses_shoal = False
        self.suspending = False
        self.outcome: Finish | None = None
        self._failures = Failures(spec.max_restarts)
        self._serial = term * NUMBERS_PER_TERM
        self._actions: list[Action] = []
        self._inherited: set[Worker] = set()
        self._roll_call_ends = 0.0
        self._has_trained = False
        self._concluded = False
        """A leader has run the script's ending and exited 0."""
        self._farewell: Replica | None = None
        """The replica that finished the script after the fewest rounds."""

    @property
    def replicas(self) -> list[Replica]:
        return [r for worker in self.workers.values() for r in worker.replicas.values()]

    @property
    def staying(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.leaving]

    def find(self, index: int, attempt: int) -> Worker | None:
        """None for an agent that has been given up for dead, whose last words may come late."""
        worker = self.workers.get(index)
        is_current = worker and worker.attempt == attempt and worker.contact != Contact.UNSTARTED
        return worker if is_current else None

    # Events.

    def inherit(self, attempts: Iterable[tuple[int, int]], now: float) -> None:
        """Expect the workers, as (index, attempt), that an earlier coordinator started."""
        for index, attempt in attempts:
            self.workers[index] = Worker(index, attempt, Contact.EXPECTED)
        self._inherited = set(self.workers.values())
        self._roll_call_ends = now + self.spec.liveness_timeout

    def scale(self, size: int) -> list[Worker]:
        """Returns the workers that were added or told to leave."""
        self.spec.check_size(size)
        staying = self.staying
        first = max(self.workers, default=-1) + 1
        added = [Worker(first + offset) for offset in range(size - len(staying))]
        self.workers.update((worker.index, worker) for worker in added)
        for worker in staying[size:]:
            worker.leaving = "was removed"
        return added + staying[size:]

    def on_report(self, report: WorkerReport, now: float) -> bool:
        """Returns whether there may be something new to decide."""
        worker = self.find(report.index, report.attempt)
        if worker is None or report.serial <= worker.serial:
            return False
        news = not worker.is_connected or report.wants_to_leave
        worker.serial, worker.heard_at, worker.contact = report.serial, now, Contact.CONNECTED
        worker.master_address = report.master_address
        if report.wants_to_leave and not self.suspending:
            worker.leaving = worker.leaving or "left on a signal"
        for slot, said in enumerate(report.replicas[: self.spec.replicas_per_worker]):
            if worker in self._inherited and said.launch:
                worker.replicas[slot] = Replica(worker, slot, said.launch, Placement(), now, 0)
            replica = worker.replicas.get(slot)
            if replica and replica.launch == said.launch and not replica.ended:
                news |= self._update(replica, said, now)
        if worker in self._inherited:
            self._inherited.discard(worker)
            self.gangs.enrol(worker)
        return news

    def on_agent_gone(self, index: int, attempt: int, now: float) -> None:
        worker = self.find(index, attempt)
        if worker is None:
            return
        self._actions.append(KillWorker(index, attempt))
        self._inherited.discard(worker)
        running = [replica for replica in worker.replicas.values() if not replica.ended]
        worker.contact, worker.orders, worker.serial = Contact.UNSTARTED, None, -1
        for replica in running:
            replica.ended = True
        if not worker.leaving and (running or not worker.replicas):
            self._on_death(worker, running, Death(worker.name), now)

    def fail(self, message: str, traceback: str = "") -> None:
        self.outcome = self.outcome or Finish(State.FAILED, 1, message, traceback)

    # Decisions.

    def decide(self, now: float) -> list[Action]:
        if self.outcome is None and not (self._inherited and now < self._roll_call_ends):
            self._drop_the_silent(now)
            self._check_for_the_end()
            if self.outcome is None:
                self._provide(now)
                self._regroup(now)
                self._give_orders()
        actions: list[Action] = [*self.chronicle.take(), *self._actions]
        self._actions = []
        return [*actions, self.outcome] if self.outcome else actions

    def _update(self, replica: Replica, said: ReplicaReport, now: float) -> bool:
        before, replica.report = replica.report, said
        standing = replica.standing
        self.uses_shoal |= said.standing is not None
        if standing.wants_to_leave and not self._is_unwanted(replica):
            replica.worker.leaving = replica.worker.leaving or "left on a signal"
        if replica.has_trained:
            self._has_trained = True
            if said.standing != before.standing and standing.phase is Phase.TRAINING:
                replica.wave = self._failures.wave
                replica.joined_at = replica.joined_at or now
            # Steps that are redone after a restart from a checkpoint are not progress.
            if said.gauge.step > self.progress.step:
                self._failures.forget()
                self.generations.stalls = 0
            if said.gauge.step >= self.progress.step:
                self.progress = said.gauge
            self.chronicle.on_gauge(replica)
        if said.exit:
            self._on_exit(replica, now)
        return (said.launch, said.standing, said.exit) != (before.launch, before.standing, None)

    def _on_exit(self, replica: Replica, now: float) -> None:
        replica.ended = True
        worker, standing, end = replica.worker, replica.standing, replica.report.exit
        assert end is not None
        failure = standing.failure
        if failure and failure.fatal:
            if replica.has_trained or not self._state_survives():
                self.fail(failure.message, failure.traceback)
            else:
                self.refusals[worker] = failure.message
                worker.leaving = f"was refused: {failure.message}"
        elif standing.obsolete or (standing.phase is Phase.GONE and not failure):
            pass  # A planned exit. `_provide` starts another process if one is wanted.
        elif end.code == 0 and replica.has_trained and not failure:
            replica.finished = True
            self._concluded |= standing.rank == 0
            rounds = replica.report.gauge.rounds
            if self._farewell is None or rounds < self._farewell.report.gauge.rounds:
                self._farewell = replica
        elif self._is_unwanted(replica) and not replica.has_trained:
            pass  # It was told to stop, or lost its gang.
        elif end.code == 0 and not self._has_trained:
            replica.finished = True
        else:
            death = Death(worker.name, end, failure, replica.report.gauge.site)
            self._on_death(worker, [replica], death, now)

    def _on_death(self, worker: Worker, victims: list[Replica], death: Death, now: float) -> None:
        if any(r.joined_at is not None and now - r.joined_at > HEALTHY_STRETCH for r in victims):
            worker.crashes = 0
        worker.crashes, worker.last_death = worker.crashes + 1, death.cause
        delay = back_off(worker.crashes)
        worker.start_after = now + delay
        if not self._concluded and (
            any(victim.has_trained for victim in victims) or not self._can_do_without(worker)
        ):
            self._failures.record(
                death, max((r.wave for r in victims), default=self._failures.wave)
            )
            self.outcome = self.outcome or self._failures.verdict(
                state_survives=any(r.has_trained and not r.ended for r in self.replicas)
            )
        replaced = not (self.outcome or worker.leaving or self.suspending or self._concluded)
        self.chronicle.on_death(death, delay if replaced else None)

    def _state_survives(self) -> bool:
        return any(replica.holds_state for replica in self.replicas)

    def _can_do_without(self, worker: Worker) -> bool:
        """A newcomer that cannot start is no reason to give up on a job that can train."""
        sound = [
            r
            for r in self.replicas
            if r.report.standing and not (r.ended or r.worker.crashes or r.worker is worker)
        ]
        return self._state_survives() or count_workers(sound) >= self.spec.min_workers

    def _is_unwanted(self, replica: Replica) -> bool:
        restarting = self.gangs.is_stopping and replica in self.gangs.replicas
        return bool(replica.worker.leaving) or self.suspending or self._concluded or restarting

    def _drop_the_silent(self, now: float) -> None:
        for worker in self.workers.values():
            if worker.is_connected and now - worker.heard_at > self.spec.liveness_timeout:
                worker.contact = Contact.SILENT
                self.chronicle.say(f"{worker.name} has been silent for too long")
        unheard = [w for w in self.workers.values() if w.contact is Contact.SILENT]
        # If nobody else has the state, a frozen copy of it is worth waiting for.
        if unheard and any(
            r.worker.is_connected and (r.holds_state or not self.uses_shoal) for r in self.replicas
        ):
            for worker in unheard:
                for replica in worker.replicas.values():
                    replica.ended = True
        for worker in unheard:
            unwanted = worker.leaving or self.suspending or self._concluded
            if unwanted and not any(r.holds_state for r in worker.replicas.values()):
                self.on_agent_gone(worker.index, worker.attempt, now)

    def _check_for_the_end(self) -> None:
        replicas = self.replicas
        holders = [replica for replica in replicas if replica.holds_state]
        if done := self._farewell:
            rounds = done.report.gauge.rounds
            for other in (r for r in replicas if r.has_trained and (r.holds_state or r.finished)):
                if other.standing.round >= rounds or other.report.gauge.rounds > rounds:
                    self.fail(
                        f"the replicas disagree: {done.worker.name} finished the script while "
                        f"{other.worker.name} went on training or evaluating. Every replica "
                        "must reach the same `break` and the same `run.evaluate`"
                    )
        if self.generations.stalls > MAX_STALLS:
            trouble = next((r.standing.trouble for r in replicas if r.standing.trouble), "")
            self.fail(f"the replicas cannot work together: {trouble}")
        if self.outcome or holders:
            return
        self._farewell = None
        finished = [replica for replica in replicas if replica.finished]
        if self._concluded or (not self._has_trained and 0 < len(finished) == len(replicas)):
            self.outcome = Finish(State.SUCCEEDED, 0)
        elif (self.suspending or not self.staying) and not any(r.is_running for r in replicas):
            message = f"continue it with `shoal resume {self.spec.name}`"
            self.outcome = Finish(State.SUSPENDED, EXIT_DEPARTED, message)
        elif self._has_trained:
            for replica in finished:  # No leader got through the ending, so it is run again.
                replica.finished = False

    def _provide(self, now: float) -> None:
        """Start what is missing, and forget the workers that have left."""
        for worker in list(self.workers.values()):
            if worker.leaving and worker.contact is Contact.UNSTARTED:
                del self.workers[worker.index]
                self.chronicle.on_departure(worker)
        if self.suspending or self._concluded:
            return
        staying = self.staying
        for worker in staying:
            if worker.contact is Contact.UNSTARTED and now >= worker.start_after:
                worker.attempt, worker.contact = self._next_serial(), Contact.EXPECTED
                self._actions.append(StartWorker(worker.index, worker.attempt))
        if not self.uses_shoal:
            self._start_gang(now)
            return
        slots = self.spec.replicas_per_worker
        for node, worker in enumerate(staying):
            if now < worker.start_after or not worker.is_connected:
                continue
            for slot in range(slots):
                if (old := worker.replicas.get(slot)) is None or (old.ended and not old.finished):
                    # Only a job's founders may take themselves for its leader before they join.
                    rank = max(node * slots + slot, int(self._has_trained))
                    self._launch(
                        worker, slot, Placement(rank, max(len(staying) * slots, rank + 1)), now
                    )

    def _start_gang(self, now: float) -> None:
        members = self.gangs.advance(list(self.workers.values()), now)
        slots, restarts = self.spec.replicas_per_worker, self._failures.wave
        for node, worker in enumerate(members):
            for slot in range(slots):
                rank, master = node * slots + slot, members[0].master_address
                self._launch(
                    worker, slot, Placement(rank, len(members) * slots, master, restarts), now
                )
            self.gangs.enrol(worker)
        if members and self.gangs.started > 1:
            self.chronicle.say(f"restarting the program on {plural(len(members), 'worker')}")

    def _launch(self, worker: Worker, slot: int, placement: Placement, now: float) -> None:
        launch, wave = self._next_serial(), self._failures.wave
        worker.replicas[slot] = Replica(worker, slot, launch, placement, now, wave)

    def _next_serial(self) -> int:
        self._serial += 1
        return self._serial

    def _regroup(self, now: float) -> None:
        generations = self.generations
        if generations.notice_formation():
            assert generations.formed is not None
            self.chronicle.on_formation(generations.formed)
        suspect = self._failures.suspect
        generations.advance(
            self.replicas,
            now,
            stopping=self.suspending,
            save_at=suspect.step if suspect else None,
            all_known=not self._inherited,
        )
        group = generations.current
        if group and group.mode is Mode.HOLD and group is generations.formed:
            self.chronicle.on_hold(group, plural(self.spec.min_workers, "worker"))

    def _give_orders(self) -> None:
        for worker in self.workers.values():
            if not worker.is_connected:
                continue
            slots = range(self.spec.replicas_per_worker)
            replicas = [worker.replicas.get(slot) for slot in slots]
            quit_ = bool(worker.leaving) and not any(r and r.is_running for r in replicas)
            orders = Orders(0, tuple(map(self._order, replicas)), quit_)
            if orders != worker.orders:
                worker.orders = orders
                numbered = replace(orders, serial=self._next_serial())
                self._actions.append(SendOrders(worker.index, numbered))

    def _order(self, replica: Replica | None) -> ReplicaOrder:
        if replica is None:
            return ReplicaOrder()
        group = self.generations.current
        # One that has the state, or may be receiving it, goes between steps and needs no signal.
        involved = replica.has_trained or (group is not None and replica in group.ranks)
        return ReplicaOrder(
            launch=replica.launch,
            stop=replica.ended or (self._is_unwanted(replica) and not involved),
            placement=replica.placement,
            assignment=self.generations.assignment(replica),
        )
