"""python -m tests.training.simulation [COUNT [FIRST [SHARDS]]]

Runs the replicas' own code, from `run.steps` down to the messages, under seeded schedules. Any
message may be the one at which its sender dies, freezes or loses the connection, and workers join
and leave meanwhile. The coordinator's own code chooses the generations, and hears of things late.

In the odd schedules the replicas are on several hosts, so their gradients travel as messages too,
from threads that take turns with the rest. Some replicas have little room for partial sums.

In some, a replica is several processes, which the agent's own code reports as one. They take their
micro-batches in waves, but each holds the whole model, since FSDP cannot run on this network.
"""

import contextlib
import functools
import gc
import operator
import os
import random
import signal
import sys
import types
from collections import defaultdict
from unittest import mock

import fsspec
import greenlet
import torch

from shoal.common.control.messages import Exit, Placement, ReplicaReport
from shoal.controlplane.agent import replica as agent
from shoal.controlplane.membership.generations import Generations
from shoal.controlplane.membership.roster import REMOVED, Contact, Replica, Worker
from shoal.distributed import allowance, communicator, early_exchange, layout, routes, shared_memory
from shoal.errors import EXIT_DEPARTED, ShardLostError, UnfitError
from shoal.training import early_exit, run
from shoal.training.checkpoint import saver
from shoal.training.checkpoint.store import CheckpointStore
from shoal.training.checks import data_check
from shoal.training.checks.untracked import Untracked
from shoal.training.core import attempt, checked_pass, driver, passes
from shoal.training.core.calls import Calls
from shoal.training.data import seeding
from shoal.training.exit_hooks import ExitHooks
from shoal.training.replica import audit, manager, precopy, relay
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.shards import refusals, scatter_rows
from shoal.training.state import reach
from shoal.training.state.tensors import raw_bytes
from shoal.training.state.tracked import TrackedState
from tests.training.network import (
    Listener,
    Queue,
    SimulatedLink,
    Transport,
    Work,
    block_until,
    join_shards,
)

CPU = torch.device("cpu")
OUTPUT = "memory://simulation"
STEPS = 3
TICK = 0.02
MOST_TICKS = 50_000
SHARDS = (1,) * 8 + (2, 2, 3)
"""By seed. An odd number of them, so that each meets one host and several."""
FAULTS = ("death", "death after sending", "death half way", "freeze", "cut")
EVICTION = "eviction"

# So unequal that another order of additions would round otherwise.
DATA = torch.tensor([[(-3.0) ** (n * m % 17) / 7 for m in range(1, 41)] for n in range(8)])


def train(job, seen, in_lockstep, device):
    """The script. It tells `seen` each step's opening weights, and the gradient that it applies.
    Shards must be `in_lockstep`: they make equally many backward calls. Each sample passes
    through `device`."""
    model = torch.nn.ParameterList([torch.zeros(40) for _ in range(3)])
    state = {"momentum": torch.zeros(3, 40), "steps": torch.zeros(2000)}
    weights, patchy, rare = model
    job.track(model=model, state=state)
    sizes = {"batch_size": 1, "global_batch_size": 6, "collate_fn": operator.itemgetter(0)}
    for step in job.steps(list(DATA), max_steps=STEPS, shuffle=False, **sizes):
        opening = [values.tolist() for values in (*model, state["momentum"], state["steps"][:2])]
        for sample in map(device, step):
            # Some of this no forecast can know: a second call, and a parameter's first gradient.
            is_odd, is_last = bool(sample[0] < 0), step.index == STEPS - 1
            weight = 1 + is_odd * step.index
            step.backward((weights + patchy if is_odd else weights).dot(sample), weight=weight)
            if is_last and (is_odd or in_lockstep):
                step.backward((weights + rare).dot(sample.flip(0)), weight=weight)
        seen(step.index, (opening, [p.grad is not None and p.grad.tolist() for p in model]))
        gradients = [torch.zeros(40) if p.grad is None else p.grad for p in model]
        state["momentum"] = state["momentum"] / 2 + torch.stack(gradients)
        for parameter, change in zip(model, state["momentum"], strict=True):
            parameter.detach().sub_(change)
        state["steps"].data[1] += 1  # It passes for steady, so newcomers copy it too soon.
    return [parameter.tolist() for parameter in model]


def nothing(*_):
    pass


def swap_among_shards(shards, sends, receives):
    offer = {peer: bytes(raw_bytes(values)) for peer, values in sends.items()}
    offers = shards.gather("swapping", offer, dict[int, bytes])
    for peer, values in receives.items():
        raw_bytes(values)[:] = offers[peer][shards.rank]
    return nothing


class Outputs:
    rewind_metrics = nothing


class Member:
    """A replica, and what the coordinator has heard of it."""

    def __init__(self, world, worker):
        self.processes = [Process(world) for _ in range(world.shards)]
        for process, *groups in zip(
            self.processes, *map(join_shards, [self.processes] * 2), strict=True
        ):
            process.shards, process.savers = groups
        launch = self.processes[0].number
        self.agent = agent.Replica(launch, self.processes)
        self.record = Replica(worker, 0, launch, Placement(), world.now, 0)

    @property
    def thaws_at(self):
        return max(process.thaws_at for process in self.processes)


class Process:
    def __init__(self, world):
        self.world, self.number = world, len(world.processes)
        world.processes.append(self)
        self.link, self.listener = SimulatedLink(), Listener(self, world.processes)
        self.link.publish(port=self.number)
        self.exit, self.thaws_at, self.last_step = None, 0.0, None
        self._threads, self._is_doomed = {}, False
        """Each with the condition that it waits for."""
        self.spawn(self._main)

    def spawn(self, work):
        self._threads[greenlet.greenlet(work, self.world.scheduler)] = lambda: True

    @property
    def is_frozen(self):
        return self.world.now < self.thaws_at

    def moves(self):
        threads = () if self.has_ended or self.is_frozen else self._threads.items()
        return [functools.partial(self._run, thread) for thread, can_run in threads if can_run()]

    def _run(self, thread):
        self.world.running = self
        self._threads[thread] = thread.switch()
        if thread.dead:
            del self._threads[thread]

    # As the agent sees it.

    has_ended = property(lambda self: self.exit is not None)
    status = property(lambda self: self.link.replica_status)
    introduce = nothing

    def report(self):
        return ReplicaReport(self.number, self.status, exit=self.exit)

    def kill(self, code=-signal.SIGKILL):
        self.exit = self.exit or Exit(code)
        for connection in self.listener.ends:
            connection.close()

    def dispose(self):
        self.kill()
        for thread in list(self._threads):
            thread.throw(greenlet.GreenletExit)
        os.close(self.link._news)

    def before_message(self, connection, data, rarity=1):
        fault = self.world.next_fault(self, rarity)
        if fault == "freeze":
            self.thaws_at = self.world.now + self.world.chance.choice([0.2, 2, 20])
        elif fault == "cut":
            connection.close()
        self._is_doomed |= fault in ("death after sending", "death half way")
        if fault == "death":
            self.kill()
        block_until(lambda: True)
        return data[: len(data) // 2] if fault == "death half way" else data

    def after_message(self):
        if self._is_doomed:
            self.kill()
            block_until(lambda: False)

    def _main(self):
        job, outputs = JobState(TrackedState(CPU), "", self.link.note, self.shards), Outputs()
        writer = saver.Saver(CheckpointStore(OUTPUT, self.savers), self.link)
        writer.interval = saver.Interval(steps=self.world.checkpoint_every)
        checkpoints = CheckpointManager(job, writer, outputs, self.link)
        replica = manager.ReplicaManager(self.link, job, checkpoints, self.listener)
        handle = run.Run(Calls(replica, 0, CPU), outputs, ExitHooks(replica, outputs), (0, 1))
        handle._calls.verification.every = self.world.verify_every
        try:
            device = functools.partial(self._compute, replica)
            weights = train(handle, self._check_step, self.world.in_lockstep, device)
            self.world.on_finish(weights, is_leader=handle.is_leader)
        except UnfitError:
            assert self.number == self.world.faulty, "a sound device was evicted"
            self.world.trace.append((self.world.messages, self.number, EVICTION))
            self.kill(1)
        except SystemExit as leaving:
            if leaving.code != EXIT_DEPARTED:
                raise
            self.kill(EXIT_DEPARTED)
        except ShardLostError:
            self.kill(1)
        self.kill(0)

    def _compute(self, replica, sample):
        """A faulty device errs whenever another could notice. With one other, it errs anew each
        time, since two that each repeat themselves would stop the job."""
        if self.number != self.world.faulty or replica.size == 1:
            return sample
        return sample * (2 if replica.size > 2 else 2 + self.world.chance.random())

    def _check_step(self, index, values):
        assert self.last_step in (None, index - 1), f"step {index} follows {self.last_step}"
        self.last_step = index
        assert values == self.world.calm.setdefault(index, values), f"step {index} differs"
        self.world.on_step(index)


class World:
    """With no seed, it is the undisturbed run that fills `calm`."""

    def __init__(self, seed, shards, calm):
        self.shards, self.in_lockstep = 1 if seed is None else shards, shards > 1
        self.chance, self.calm = random.Random(seed), calm[self.in_lockstep]
        self.settings = random.Random(f"settings {seed}")
        self.now, self.messages, self.trace = 0.0, 0, []
        self.processes, self.members, self.workers = [], [], []
        self.scheduler, self.running = greenlet.getcurrent(), None
        self.transports, self.has_channels = defaultdict(dict), self.chance.random() < 0.7
        hosts = self.chance.choice([2, 3, 9]) if seed and seed % 2 else 1
        self._host_of = [self.chance.randrange(hosts) for _ in range(9)]
        self.checkpoint_every = self.chance.choice([0, 0, 1, 3])
        self.verify_every = {5: 1, 6: 2}.get(seed % 7) if seed and shards == 1 else None
        self.faulty = seed % 3 if self.verify_every == 1 else None
        """The process whose device computes wrongly."""
        self._generations = Generations(1, 0)
        self._is_done = False
        # With no seed, one worker that is left alone.
        size, self._faults_left, resizes = (
            (1, 0, 0) if seed is None else map(self.chance.randint, (1, 1, 1), (3, 4, 3))
        )
        self._fault_rate = self.chance.choice([0.01, 0.03, 0.07, 0.2]) / shards**3
        self._resizes = sorted(self.chance.randrange(STEPS) for _ in range(resizes))
        """The steps at which they are asked for."""
        for _ in range(size):
            self._add_worker()

    def find_hosts(self, reach):
        places = self._host_of[: len(reach)]
        return [[r for r, at in enumerate(places) if at == host] for host in dict.fromkeys(places)]

    def next_fault(self, process, rarity):
        self.messages += 1
        if not self._faults_left or self.chance.random() >= self._fault_rate / rarity:
            return None
        self._faults_left -= 1
        self.trace.append((self.messages, process.number, self.chance.choice(FAULTS)))
        return self.trace[-1][-1]

    def on_step(self, index):
        """A step takes a while, so that what has been asked for may happen meanwhile."""
        if self._resizes and self._resizes[0] <= index:
            self._resize()
        until = self.now + self.chance.choice([0, 0.1, 0.4])
        block_until(lambda: self.now >= until)

    def on_finish(self, weights, *, is_leader):
        assert weights == self.calm.setdefault("end", weights), "the final weights differ"
        self._is_done |= is_leader

    def run(self):
        for _ in range(MOST_TICKS):
            if self._is_done:
                return
            self.now += TICK
            moves = [move for process in self.processes for move in process.moves()] * 2
            self.chance.choice([*moves, self._coordinate])()
        states = [(p.number, p.link.replica_status) for p in self.processes if not p.has_ended]
        raise AssertionError(f"the job hangs: {states}")

    def _add_worker(self):
        worker = Worker(len(self.workers), contact=Contact.CONNECTED, host="memory", admitted=True)
        self.workers.append(worker)

    def _resize(self):
        self._resizes.pop(0)
        staying = [worker for worker in self.workers if not worker.leaving]
        if len(staying) > 1 and self.chance.random() < 0.5:
            self.chance.choice(staying).leaving = REMOVED
        else:
            self._add_worker()

    def _coordinate(self):
        """Each report, order and replacement comes now or later."""
        known = [member for member in self.members if not member.record.ended]
        for member in known:
            if self.chance.random() < 0.7:
                self._hear_of(member, known)
        for worker in self.workers:
            is_vacant = not any(not replica.ended for replica in worker.replicas.values())
            if is_vacant and not worker.leaving and (not known or self.chance.random() < 0.4):
                self.members.append(member := Member(self, worker))
                worker.replicas[0], worker.contact = member.record, Contact.CONNECTED
        replicas = [replica for worker in self.workers for replica in worker.replicas.values()]
        self._generations.notice_formation()
        self._generations.advance(replicas, self.now, stopping=False, save_at=None, all_known=True)
        for member in known:
            for process in member.processes:
                if not process.is_frozen and self.chance.random() < 0.7:
                    assignment = self._generations.assignment(member.record)
                    process.link.assignment = assignment or process.link.assignment

    def _hear_of(self, member, known):
        record, worker = member.record, member.record.worker
        if self.now < member.thaws_at:
            if member.thaws_at - self.now > 1:
                worker.contact = Contact.SILENT
                # It is given up if others have the state, and may wake before it is killed.
                record.ended = any(
                    o.record.holds_state and o.record.worker.is_present for o in known
                )
            return
        worker.contact = Contact.CONNECTED
        member.agent.on_change()
        record.report = member.agent.report()
        record.ended = record.report.exit is not None


@contextlib.contextmanager
def simulating():
    """Yields a function that runs one schedule, and returns its faults."""
    world = None
    clock = types.SimpleNamespace(monotonic=lambda: world.now, thread_time=lambda: world.now / 500)

    def simulate(seed, shards=1):
        nonlocal world
        world = World(seed, shards, calm)
        try:
            with (
                mock.patch.object(routes, "_HALVINGS_PER_STAGE", world.settings.choice([1, 4])),
                mock.patch.object(relay, "WORTH_RELAYING", world.settings.choice([1, 1, 1 << 20])),
            ):
                world.run()
        except Exception as error:
            error.add_note(f"schedule {seed} of {shards} shards, with the faults {world.trace}")
            raise
        finally:
            for process in world.processes:
                process.dispose()
            fsspec.filesystem("memory").rm(OUTPUT, recursive=True)
        return world.trace, world.messages

    with contextlib.ExitStack() as patches:
        for module in (attempt, passes, checked_pass, driver, audit, manager, data_check, saver):
            patches.enter_context(mock.patch.object(module, "time", clock))
        for owner, name, stand_in in (
            (saver.Saver, "_start", lambda _, work: work()),
            (communicator, "ProcessGroupTransport", lambda *rest: Transport(world, *rest)),
            (communicator, "AbortableWork", lambda work, _: Work(world, work)),
            (early_exchange, "AbortableWork", lambda work, _: Work(world, work)),
            (precopy, "AbortableWork", lambda work, _: Work(world, work)),
            (early_exchange, "SimpleQueue", Queue),
            (shared_memory, "_find_hosts", lambda reach: world.find_hosts(reach)),
            (scatter_rows, "swap", lambda *both: swap_among_shards(world.running.shards, *both)),
            (refusals, "check_sharded", nothing),
            (refusals, "refusing_stock_clipping", contextlib.nullcontext),
            (checked_pass, "_name_the_worker", lambda: f"worker-{world.running.number}"),
            (communicator, "wants_overlap", lambda *_, **__: True),
            (layout, "_SMALLEST_EARLY_BUCKET", 1),
            (relay, "_STRIPE", 4096),
            (layout, "_RELEASE_PATIENCE", 0),
            (allowance, "chosen_limit", lambda: world.settings.choice([None, 0, 1200])),
            # These look into the script and the heap, which all replicas share here.
            (reach, "script_variables", dict),
            (reach, "callers_variables", dict),
            (early_exit, "find_counter", nothing),
            (ExitHooks, "on_dropped", nothing),
            (Untracked, "search", nothing),
            # They share the random generators and the profiler too. The script uses neither.
            (seeding, "reseed", nothing),
            (seeding, "digests", dict),
            (seeding, "preserved", contextlib.nullcontext),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        calm = defaultdict(dict)
        for shards in (1, 2):
            simulate(None, shards)
        yield simulate


def main(count=10_000, first=0, shards=None):
    torch.set_num_threads(1)
    gc.freeze()
    seeds = range(first, first + count)
    with simulating() as simulate:
        faults = sum(len(simulate(seed, shards or SHARDS[seed % len(SHARDS)])[0]) for seed in seeds)
    print(f"{count} schedules with {faults} faults ended with the undisturbed run's weights")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
