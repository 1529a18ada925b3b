"""One job's membership: events and the time go in, and `decide` says what to do."""

from msgspec.structs import replace

from shoal.common.control.messages import (
    Hello,
    Mode,
    Phase,
    Placement,
    ReplicaReport,
    Shutdown,
    WorkerReport,
)
from shoal.common.job.spec import JobSpec
from shoal.common.job.term import Cause, Departure, Term
from shoal.common.units import plural
from shoal.controlplane.membership.actions import Action, KillWorker
from shoal.controlplane.membership.admissions import Admissions, Standstill
from shoal.controlplane.membership.checkpoint_search import CheckpointSearch
from shoal.controlplane.membership.enrolment import find_opening
from shoal.controlplane.membership.event_log import EventLog
from shoal.controlplane.membership.exit_policy import ExitPolicy
from shoal.controlplane.membership.failures import Death
from shoal.controlplane.membership.gangs import Gangs
from shoal.controlplane.membership.generations import Generations
from shoal.controlplane.membership.launches import Launches
from shoal.controlplane.membership.orders import OrderIssuer
from shoal.controlplane.membership.roster import (
    LOST,
    REMOVED,
    SIGNALLED,
    Contact,
    Replica,
    Roster,
    Worker,
)
from shoal.controlplane.membership.serials import NUMBERS_PER_TERM, Serials
from shoal.controlplane.membership.silence import Silence
from shoal.controlplane.membership.stall import Stall
from shoal.controlplane.membership.timer import Timer
from shoal.controlplane.membership.unsaved import Unsaved

MAX_STALLS = 20
"""Generations in a row that may break with all their members alive, before the job fails."""
_DOUBT_AFTER = 3.0
"""Seconds for which all members may wait for each other, before their connections are probed."""


class Membership:
    def __init__(self, spec: JobSpec, term: int = 0) -> None:
        self.spec = spec
        self.workers = Roster()
        self.generations = Generations(spec.min_workers, term * NUMBERS_PER_TERM)
        self.gangs = Gangs(spec)
        self.event_log = EventLog()
        self.exit_policy = ExitPolicy(spec, self.workers, self.event_log)
        self.stall = Stall(spec.step_timeout)
        self.unsaved = Unsaved()
        self.preemptible: set[int] = set()
        """The attempts that a scheduler may take back."""
        self._admissions = Admissions()
        self._standstill = Standstill(_DOUBT_AFTER)
        self._shortage = Timer()
        self.checkpoints = CheckpointSearch(spec, self.workers, self.exit_policy, self.event_log)
        self._serials = Serials(term)
        parts = spec, self.workers, self.gangs, self.exit_policy, self.event_log
        self._silence = Silence(*parts)
        self.launches = Launches(*parts, self._serials)
        self._orders = OrderIssuer(
            self.workers, self.generations, self._admissions, self._serials, self._is_unwanted
        )
        self._actions: list[Action] = []
        self._reports_due_at = 0.0

    def find(self, index: int, attempt: int) -> Worker | None:
        """None for an agent that has been given up for dead, whose last reports may come late."""
        worker = self.workers.get(index)
        is_current = worker and worker.attempt == attempt and worker.contact != Contact.UNSTARTED
        return worker if is_current else None

    @property
    def has_a_successor(self) -> bool:
        """Whether a worker that could start another coordinator is there, or was asked for."""
        return any(worker.contact is not Contact.UNSTARTED for worker in self.workers.staying)

    # Events.

    def inherit(self, term: Term, now: float) -> None:
        """Expect the workers that an earlier coordinator had, or had asked for."""
        self.exit_policy.suspending, self.gangs.kept = term.suspending, term.kept
        self.checkpoints.furthest = term.saved
        for old in sorted(term.workers, key=lambda old: old.index):
            worker = Worker(old.index, old.attempt, Contact.EXPECTED, heard_at=now)
            worker.leaving, worker.is_expiring = term.leaving.get(old.attempt), old.is_expiring
            self.workers.add(worker)
            worker.is_inherited = old.process is not None
            self._reports_due_at = now + self.spec.liveness_timeout
        size = min(max(len(self.workers.lasting), term.size), term.wanted)
        may_scale = self.workers and not (self.spec.rendezvous or term.suspending)
        if may_scale and size >= self.spec.min_workers:
            self.scale(size)

    def recorded_in(self, term: Term) -> Term:
        """With what a successor cannot learn from the agents' reports."""
        return replace(
            term,
            size=len(self.workers.lasting),
            leaving={w.attempt: w.leaving for w in self.workers.values() if w.leaving},
            kept=self.gangs.kept,
            saved=self.checkpoints.furthest,
            suspending=self.exit_policy.suspending,
        )

    def scale(self, size: int) -> list[Worker]:
        """Returns the workers that were added or told to leave."""
        self.spec.check_size(size)
        lasting = self.workers.lasting
        if self.preemptible:  # After a handover, the worker that is safest may be the newest.
            lasting.sort(key=lambda w: (not w.is_connected, w.attempt in self.preemptible))
        first = max(self.workers, default=-1) + 1
        added = [self.workers.add(Worker(first + offset)) for offset in range(size - len(lasting))]
        for worker in lasting[size:]:
            worker.leaving = REMOVED
        return added + lasting[size:]

    def withdraw(self, newcomers: list[Worker]) -> None:
        for worker in newcomers:
            worker.leave(Departure("was withdrawn before it joined"))

    def on_hello(self, hello: Hello, now: float) -> Worker | Shutdown | str:
        """The worker that the agent is; or why it must go; or what it has to wait for."""
        worker = self.find(hello.index, hello.attempt)
        if worker is None and self.spec.rendezvous:
            known = (w for w in self.workers.staying if w.attempt == hello.attempt)
            if not isinstance(found := next(known, None) or self._enrol(hello, now), Worker):
                return found
            worker = found
        if worker is None:
            return Shutdown("was given up for dead")
        worker.node, worker.orders = hello.node, None
        return worker

    def on_report(self, report: WorkerReport, now: float) -> bool:
        """Returns whether there may be something new to decide."""
        worker = self.find(report.index, report.attempt)
        if worker is None or report.serial <= worker.serial:
            return False
        news = not worker.is_connected or worker.orders is None or report.wants_to_leave
        news |= (report.findings, report.is_warming) != (worker.findings, worker.is_warming)
        worker.serial, worker.heard_at, worker.contact = report.serial, now, Contact.CONNECTED
        worker.endpoint, worker.host = (
            report.endpoint,
            report.endpoint.host or self.launches.own_host,
        )
        worker.is_warming, worker.saved = report.is_warming, report.saved or (-1, -1)
        worker.shares_output = report.shares_output
        self.checkpoints.observe(worker)
        worker.slots, worker.findings = len(report.replicas), report.findings
        if report.wants_to_leave and not self.exit_policy.suspending:
            worker.leave(SIGNALLED)
        if worker.is_inherited:
            self._take_over(worker, report, now)
        for slot, said in enumerate(report.replicas):
            replica = worker.replicas.get(slot)
            if replica and replica.launch == said.launch and not replica.ended:
                news |= self._update(replica, said, now)
        return news

    def on_recall(self, index: int, attempt: int, reason: str) -> None:
        if worker := self.find(index, attempt):
            worker.leave(Departure(reason))

    def on_expiry(self, index: int, attempt: int) -> None:
        if (worker := self.find(index, attempt)) and not worker.is_expiring:
            worker.is_expiring = True
            self.event_log.say(f"{worker.name} nears its time limit; queueing a successor")

    def on_cancel(self, index: int, attempt: int, now: float) -> None:
        # One that is leaving already may yet save the state.
        if (worker := self.find(index, attempt)) and not worker.leaving:
            worker.leaving = Departure("was cancelled")
            self.on_agent_gone(index, attempt, now)

    def on_agent_gone(self, index: int, attempt: int, now: float, explanation: str = "") -> None:
        worker = self.find(index, attempt)
        if worker is None:
            return
        self._actions.append(KillWorker(index, attempt))
        is_inherited, worker.is_inherited = worker.is_inherited, False
        self.gangs.may_lack_a_member |= is_inherited
        running = [replica for replica in worker.replicas.values() if not replica.ended]
        worker.contact, worker.orders, worker.serial = Contact.UNSTARTED, None, -1
        worker.admitted = False
        for replica in running:
            replica.ended = True
        if worker.leaving:
            return
        if self.spec.rendezvous:  # Nobody can start it again.
            worker.leaving = LOST
        elif worker.is_expiring:
            worker.leaving = Departure("was lost, near its time limit")
        death = Death(worker.name, explanation=explanation)
        if is_inherited:  # It did not fail under this coordinator, and may have been told to go.
            self.event_log.on_death(death, None if worker.leaving else 0)
        elif running or not any(replica.finished for replica in worker.replicas.values()):
            self.exit_policy.on_death(worker, running, death, now)
        if self.spec.rendezvous and not self.workers.staying and not self.exit_policy.is_winding_up:
            self.exit_policy.fail("its last worker was lost")

    # Decisions.

    def decide(self, now: float) -> list[Action]:
        exit_policy = self.exit_policy
        # A new coordinator decides nothing until the workers have reported, or had the time to.
        awaits_reports = now < self._reports_due_at and self.workers.has_inherited
        if exit_policy.outcome is None and not awaits_reports:
            self._silence.notice(now)
            self._admit(now)
            self._refuse_those_without_a_gpu()
            self._drop_the_absent(now)
            self._release_the_expiring()
            self._fail_if_hopeless(now)
            self._watch_the_checkpoints(now)
            exit_policy.check_for_the_end(gang_has_finished=self.gangs.has_finished)
            if exit_policy.outcome is None:
                self._forget_the_departed(now)
                self._actions += self.launches.advance(now)
                self.checkpoints.advance(now)
                self._regroup(now)
                self._actions += self._orders.changes()
                self._watch_the_steps(now)
            else:
                self._notice_formation()  # Its reports may have come together with the exits.
        actions: list[Action] = [*self.event_log.take(), *self._actions]
        self._actions = []
        return [*actions, exit_policy.outcome] if exit_policy.outcome else actions

    def _enrol(self, hello: Hello, now: float) -> Worker | Shutdown | str:
        if hello.job == self.spec.name:
            return Shutdown("was given up for dead", may_return=True)
        if hello.sizes != (sizes := (self.spec.min_workers, self.spec.max_workers)):
            theirs, ours = (f"{least}:{most}" for least, most in (hello.sizes, sizes))
            return Shutdown(f"was refused: it has --nnodes {theirs}, and the job {ours}", 2)
        most = self.gangs.kept_size or self.spec.max_workers
        # The index that it had elsewhere is no claim to one here.
        opening = find_opening(self.workers, -1 if hello.job else hello.index, most)
        if isinstance(opening, str):
            return opening
        if old := opening.taken_from:
            old.leaving = LOST
            self.on_agent_gone(old.index, old.attempt, now)
            del self.workers[old.index]
        worker = self.workers.add(
            Worker(opening.index, hello.attempt, Contact.EXPECTED, heard_at=now)
        )
        # One that names a job has outlived a coordinator, and all record of that one.
        worker.is_inherited = bool(hello.job)
        return worker

    def _take_over(self, worker: Worker, report: WorkerReport, now: float) -> None:
        worker.is_inherited = False
        for slot, said in enumerate(report.replicas):
            if said.launch:
                worker.replicas[slot] = Replica(worker, slot, said.launch, Placement(), now, 0)
                worker.admitted |= said.exit is None
                self._serials.follow_on_from(said.launch)
                self.generations.follow_on_from(said.status.generation if said.status else 0)
        self.gangs.enrol(worker)

    def _update(self, replica: Replica, said: ReplicaReport, now: float) -> bool:
        """Returns whether more than its progress has changed."""
        was, before, replica.report = replica.status, replica.report, said
        status = replica.status
        self.exit_policy.uses_shoal |= said.status is not None
        self.exit_policy.has_checkpoints &= status.has_checkpoints
        self.exit_policy.cannot_save = self.exit_policy.cannot_save or status.cannot_save
        if self.exit_policy.uses_shoal:
            self.gangs.kept = None
        elif said.traits.refusal:
            self.exit_policy.fail(said.traits.refusal)
        elif self.gangs.observe(said.traits):
            self._fix_the_size(said.traits.framework, said.traits.cure)
        if status.wants_to_leave and not self._is_unwanted(replica):
            replica.worker.leave(SIGNALLED)
        if replica.has_trained:
            has_moved = (status.phase, status.generation) != (was.phase, was.generation)
            if has_moved and status.phase is Phase.TRAINING:
                replica.recoveries = self.exit_policy.failures.recoveries
                replica.joined_at = replica.joined_at or now
            if self.exit_policy.on_progress(replica):
                self.generations.stalls = 0
            self.event_log.on_progress_report(replica)
        if said.exit:
            self.exit_policy.on_exit(replica, now, unwanted=self._is_unwanted(replica))
        return (said.launch, said.status, said.exit) != (before.launch, before.status, None)

    def _fix_the_size(self, framework: str, cure: str) -> None:
        lasting, size = self.workers.lasting, self.gangs.kept_size
        if self.spec.allows_any_size or len(lasting) != size:
            where = plural(size, "worker")
            self.event_log.say(f"a {framework} script cannot be resized, so it stays on {where}")
        self.event_log.say(f"to resize this script in place, and with the same result, {cure}")
        if not self.spec.rendezvous:  # There, those that are left over wait as spares.
            members = set(self.gangs.members)
            self.withdraw(sorted(lasting, key=lambda worker: worker not in members)[size:])

    def _is_unwanted(self, replica: Replica) -> bool:
        restarting = self.gangs.is_stopping and replica in self.gangs.replicas
        return bool(replica.worker.leaving) or self.exit_policy.is_winding_up or restarting

    def _admit(self, now: float) -> None:
        doubted = None
        if group := self.generations.current:
            reports = [member.progress for member in group.members]
            position, all_wait = [r.rounds for r in reports], all(r.waits for r in reports)
            if self._standstill.is_suspicious(position, all_wait=all_wait, now=now):
                doubted = list(dict.fromkeys(member.worker for member in group.members))
        refusals = self._admissions.advance(list(self.workers.values()), now, doubted)
        for worker, reason in refusals.items():
            self.generations.stalls = 0
            if self.spec.rendezvous and not worker.replicas:
                worker.refuse_for_good(reason)
            elif reason != worker.refusal:
                self.event_log.say(f"{worker.name} is refused until this is mended: {reason}")
            worker.refusal = reason

    def _refuse_those_without_a_gpu(self) -> None:
        """Under torchrun nobody says that a job is for GPUs, but its other replicas show it."""
        joined = [r for r in self.workers.replicas if r.status.pid and not r.ended]
        if not any(replica.status.is_on_a_gpu for replica in joined):
            return
        for replica in joined:
            worker = replica.worker
            if not (replica.status.is_on_a_gpu or replica.has_trained or worker.leaving):
                worker.refuse_for_good(
                    f"the job trains on GPUs, and torch finds none on {worker.node}; check "
                    "`nvidia-smi` and the build of torch there"
                )

    def _drop_the_absent(self, now: float) -> None:
        for worker in self._silence.write_off(now):
            explanation = f"was not heard from for {now - worker.heard_at:.0f} s"
            self.on_agent_gone(worker.index, worker.attempt, now, explanation)

    def _release_the_expiring(self) -> None:
        """A worker near its time limit leaves once its successor works."""
        staying, uses_shoal = self.workers.staying, self.exit_policy.uses_shoal
        working = [w for w in staying if (w.holds_state if uses_shoal else w.is_present)]
        # A successor that was recalled has left a gap in the size, but has relieved nobody.
        surplus = len(working) - max(
            len(self.workers.lasting), self.spec.min_workers, self.gangs.kept_size
        )
        for worker in [w for w in working if w.is_expiring][: max(surplus, 0)]:
            worker.leaving = Departure("handed over ahead of its time limit")

    def _fail_if_hopeless(self, now: float) -> None:
        spec, staying = self.spec, self.workers.staying
        if self.generations.stalls > MAX_STALLS and not self._admissions.is_busy:
            troubles = (replica.status.trouble for replica in self.workers.replicas)
            self.exit_policy.fail(
                f"the replicas cannot work together: {next(filter(None, troubles), '')}"
            )
        self._limit_the_wait(now)
        if self.gangs.started:
            return
        refused = [worker for worker in staying if worker.refusal]
        if len(staying) - len(refused) >= spec.min_workers:
            return
        if refused and not spec.discovery_script:
            self.exit_policy.fail(f"{refused[0].name} was refused: {refused[0].refusal}")
        if spec.rendezvous and now > spec.rendezvous.join_timeout:
            self.exit_policy.fail(
                f"only {len(staying)} of {plural(spec.min_workers, 'node')} joined within "
                f"{spec.rendezvous.join_timeout:g} s (join_timeout)"
            )

    def _watch_the_checkpoints(self, now: float) -> None:
        exit_policy = self.exit_policy
        self.unsaved.observe(self.workers.replicas, exit_policy.progress.step, now)
        if self.unsaved.is_blocked and exit_policy.suspending and exit_policy.may_train_on:
            exit_policy.suspending = False
            exit_policy.refused_suspensions += 1
            self.event_log.say(f"not suspending, which would lose work: {self.unsaved.cause}")

    def _limit_the_wait(self, now: float) -> None:
        if (limit := self.spec.conventions.wait_limit) is None:
            return
        present, needed = sum(w.is_present for w in self.workers.staying), self.gangs.quorum
        if present >= needed:
            self._shortage.reset()
        elif self._shortage.has_lasted(limit, now):
            self.exit_policy.fail(
                f"it has had {present} of the {plural(needed, 'worker')} that it needs for "
                f"{limit:g} s (--elastic-timeout)"
            )

    def _forget_the_departed(self, now: float) -> None:
        for worker in list(self.workers.values()):
            is_awaited = worker.contact is Contact.EXPECTED and not worker.is_inherited
            if worker.leaving and is_awaited:  # It may be in a queue, and never come.
                self.on_agent_gone(worker.index, worker.attempt, now)
            if worker.leaving and worker.contact is Contact.UNSTARTED:
                del self.workers[worker.index]
                self.event_log.on_departure(worker)
                if worker.leaves_for(Cause.SIGNAL) and self._replaces_the_signalled():
                    self.scale(self.gangs.kept_size)

    def _replaces_the_signalled(self) -> bool:
        """A scheduler has rules of its own. A signal to every worker suspends the job."""
        spec = self.spec
        if (
            spec.slurm
            or spec.rendezvous
            or spec.backend == "kubernetes"
            or self.exit_policy.is_winding_up
        ):
            return False
        return 0 < len(self.workers.lasting) < self.gangs.kept_size

    def _notice_formation(self) -> None:
        if self.generations.notice_formation():
            assert self.generations.formed is not None
            self.event_log.on_formation(self.generations.formed)

    def _regroup(self, now: float) -> None:
        generations = self.generations
        self._notice_formation()
        if self.exit_policy.has_concluded:
            generations.conclude()
        suspect, saved = self.exit_policy.failures.suspect, self.checkpoints.furthest
        generations.advance(
            self.workers.replicas,
            now,
            stopping=self.exit_policy.suspending,
            save_at=suspect.step if suspect else None,
            all_known=not self.workers.has_inherited,
            saved=saved.position if saved else None,
        )
        group = generations.current
        if group and group.mode is Mode.HOLD and group is generations.formed:
            self.event_log.on_hold(group, plural(self.spec.min_workers, "worker"))

    def _watch_the_steps(self, now: float) -> None:
        group, exit_policy = self.generations.current, self.exit_policy
        is_due = group and group.mode is not Mode.HOLD and any(r.holds_state for r in group.members)
        members = [r for r in group.members if not r.ended] if group and is_due else []
        # Shoal sees a Horovod program's commits, which may be many steps apart.
        if not (exit_policy.has_checkpoints or any(member.progress.waits for member in members)):
            members = []
        self.event_log.say(self.stall.observe(exit_policy.progress.step, members, now))
