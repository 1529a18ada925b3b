"""A model of agents and replicas around the real membership core, driven by a random schedule."""

import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from shoal.common.control.messages import (
    Assignment,
    Exit,
    Mode,
    Orders,
    Phase,
    ProgressReport,
    ReplicaReport,
    ReplicaStatus,
    Shutdown,
    WorkerReport,
)
from shoal.common.job.term import Process as AgentProcess
from shoal.common.job.term import Term, WorkerRecord
from shoal.controlplane.membership.actions import (
    Announce,
    Finish,
    KillWorker,
    SendOrders,
    StartWorker,
)
from shoal.controlplane.membership.core import Membership


@dataclass(eq=False)
class Process:
    launch: int
    status: ReplicaStatus | None = None
    step: int | None = None
    """None until it holds the job's state."""
    assignment: Assignment | None = None
    group: "Group | None" = None
    exit: Exit | None = None
    progress: ProgressReport = field(default_factory=lambda: ProgressReport(rounds=1))
    is_asleep: bool = False

    def say(self, **changes):
        self.status = replace(self.status or ReplicaStatus(), **changes)

    def wants_to_meet(self):
        new, status = self.assignment, self.status
        waits = status and status.phase in (
            Phase.READY,
            Phase.STALLED,
            Phase.TRAINING,
        )
        return waits and new and new.rank is not None and new.generation > status.generation


@dataclass(eq=False)
class Group:
    members: list[Process]
    mode: Mode


@dataclass(eq=False)
class Agent:
    index: int
    attempt: int
    processes: dict[int, Process] = field(default_factory=dict)
    reports: int = 0
    orders: int = -1
    frozen: bool = False
    wants_to_leave: bool = False


class World:
    def __init__(self, spec, seed):
        self.spec, self.chance = spec, random.Random(seed)
        self.core, self.term, self.now = Membership(spec), 0, 0.0
        self.agents: dict[int, Agent] = {}
        self.in_flight = []
        self.checkpoint = self.furthest = self.redone = 0
        self.last_step = None
        self.outcome = None
        self.events = []
        self.generations = {}
        self.core.scale(spec.workers)

    def processes(self, *, awake=True):
        agents = [agent for agent in self.agents.values() if not (awake and agent.frozen)]
        return [p for agent in agents for p in agent.processes.values() if p.exit is None]

    def tick(self, *, orderly=False):
        """Unless `orderly`, each thing that could happen now may just as well happen later."""
        self.now += 0.05

        def some(items):
            items = list(items)
            self.chance.shuffle(items)
            return items if orderly else [item for item in items if self.chance.random() < 0.6]

        for agent in some(agent for agent in self.agents.values() if not agent.frozen):
            self._report(agent)
        delivered = some(range(len(self.in_flight)))
        messages, kept = self.in_flight, set(range(len(self.in_flight))) - set(delivered)
        self.in_flight = [messages[number] for number in sorted(kept)]
        for number in delivered:
            messages[number]()
        for action in self.core.decide(self.now):
            self._do(action)
        for process in some(self.processes()):
            if process.exit is None:
                self._advance(process)

    # Faults.

    def kill_agent(self, agent):
        del self.agents[agent.attempt]
        for process in agent.processes.values():
            process.exit = process.exit or Exit(-9)
        self.in_flight.append(lambda: self.core.on_agent_gone(agent.index, agent.attempt, self.now))

    def replace_coordinator(self):
        self.term += 1
        known = tuple(
            WorkerRecord(
                w.index, w.attempt, process=AgentProcess("", 1, 0), is_expiring=w.is_expiring
            )
            for w in self.core.workers.values()
            if w.attempt
        )
        term = self.core.recorded_in(Term(self.term, workers=known, wanted=self.spec.max_workers))
        self.core, self.in_flight = Membership(self.spec, self.term), []
        self.core.inherit(term, self.now)
        for old in known:
            if old.attempt not in self.agents:
                self.core.on_agent_gone(old.index, old.attempt, self.now)
        if not known:
            self.core.scale(self.spec.workers)

    # Agents.

    def _report(self, agent):
        agent.reports += 1
        replicas = tuple(
            ReplicaReport(p.launch, p.status, replace(p.progress, step=p.step or 0), p.exit)
            if (p := agent.processes.get(slot))
            else ReplicaReport()
            for slot in range(self.spec.procs_per_worker)
        )
        report = WorkerReport(
            agent.index, agent.attempt, agent.reports, replicas, agent.wants_to_leave
        )
        self.in_flight.append(lambda: self.core.on_report(report, self.now))

    def _do(self, action):
        match action:
            case StartWorker(index, attempt):
                assert all(agent.index != index for agent in self.agents.values())
                self.agents[attempt] = Agent(index, attempt)
            case KillWorker(_, attempt) if attempt in self.agents:
                self.kill_agent(self.agents[attempt])
            case SendOrders(index, orders):
                if isinstance(orders, Orders):
                    self._check_assignments(orders)
                attempt = self.core.workers[index].attempt
                self.in_flight.append(lambda: self._obey(attempt, orders))
            case Announce(message):
                self.events.append(message)
            case Finish():
                self.outcome = action

    def _check_assignments(self, orders):
        for order in orders.replicas:
            if (new := order.assignment) and new.rank is not None:
                shape, ranks = self.generations.setdefault(
                    new.generation, ((new.size, new.mode), {})
                )
                assert shape == (new.size, new.mode), "a generation never changes"
                assert ranks.setdefault(new.rank, order.launch) == order.launch, "ranks are unique"
                assert 0 <= new.rank < new.size

    def _obey(self, attempt, orders):
        agent = self.agents.get(attempt)
        if agent and agent.frozen:
            self.in_flight.append(lambda: self._obey(attempt, orders))
        if not agent or agent.frozen:
            return
        if isinstance(orders, Shutdown):
            self.kill_agent(agent)
            return
        if orders.serial <= agent.orders:
            return
        agent.orders = orders.serial
        for slot, order in enumerate(orders.replicas):
            process = agent.processes.get(slot)
            if order.launch > (process.launch if process else 0):
                if process:
                    process.exit = process.exit or Exit(-9)
                process = agent.processes[slot] = Process(order.launch)
            if process and process.launch == order.launch:
                process.assignment = order.assignment or process.assignment
                if order.stop:
                    process.exit = process.exit or Exit(-15)

    # Replicas.

    def _advance(self, process):
        if process.status is None:
            process.say(port=process.launch)
        elif process.status.phase is Phase.STARTING:
            process.say(phase=Phase.READY)
        elif process.group and self._is_broken(process):
            process.group = None
            process.say(phase=Phase.STALLED)
        elif process.assignment and process.assignment.dismissed:
            self._depart(process)
        elif process.wants_to_meet():
            process.group = None
            self._meet(process.assignment)
        elif process.group and process is process.group.members[0]:
            self._lead(process.group)

    def _is_broken(self, process):
        void = process.assignment and process.status.generation in process.assignment.void
        return void or any(other.exit for other in process.group.members)

    def _meet(self, new):
        here = [p for p in self.processes() if p.wants_to_meet()]
        members = [p for p in here if p.assignment.generation == new.generation]
        if len(members) < new.size:
            return
        members.sort(key=lambda p: p.assignment.rank)
        steps = [p.step for p in members if p.step is not None]
        stale = [p for p in members if p.step is not None and p.step < max(steps)]
        if stale or (steps and members[0].step is None):
            for p in members:
                p.group = None
                p.say(
                    phase=Phase.READY if p.step is None else Phase.STALLED,
                    generation=new.generation,
                )
            for p in stale:
                self._depart(p, obsolete=True)
            return
        group, step = Group(members, new.mode), max(steps, default=self.checkpoint)
        for rank, p in enumerate(members):
            p.group, p.step = group, step
            p.say(phase=Phase.TRAINING, generation=new.generation, rank=rank, step=step)

    def _lead(self, group):
        awake = self.processes()
        if not all(p in awake and p.group is group and not p.is_asleep for p in group.members):
            return
        step = group.members[0].step
        if group.mode is Mode.STOP:
            self.checkpoint = max(self.checkpoint, step)
            for p in group.members:
                self._depart(p)
        elif self.last_step is not None and step >= self.last_step:
            self.checkpoint = step
            for p in group.members:
                p.exit = Exit(0)
        elif group.mode is Mode.TRAIN:
            workers = [
                a for a in self.agents.values() if {*a.processes.values()} & {*group.members}
            ]
            assert len(workers) >= self.spec.min_workers
            self.redone += step < self.furthest
            self.furthest = max(self.furthest, step + 1)
            for p in group.members:
                p.step += 1

    def _depart(self, process, **status):
        process.say(phase=Phase.GONE, **status)
        process.exit = Exit(75)
