"""Feeds the membership core with messages and time, and does what it decides."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from shoal.backends.base import Backend
from shoal.control.messages import (
    Abort,
    GetStatus,
    Note,
    Orders,
    Output,
    Reply,
    Request,
    Scale,
    Suspend,
    WorkerReport,
)
from shoal.control.stream import Stream
from shoal.coordinator.journal import Journal
from shoal.errors import ShoalError, UsageError
from shoal.job import log, processes
from shoal.job.status import Instance, State
from shoal.job.store import JobFolder, JobRecord, Term
from shoal.membership import summary
from shoal.membership.actions import Action, Announce, Finish, KillWorker, SendOrders, StartWorker
from shoal.membership.core import Membership
from shoal.membership.roster import Worker, name_some
from shoal.units import plural

_TICK = 0.1
_TRIES_TO_START = 3
_SAVE_EVERY = 1.0
_LONGEST_TICK = 0.5
_DUTY_CYCLE = 0.25
"""Deciding takes time in proportion to the workers, and so does the stream of their reports.
Resting in proportion too keeps a large job's regrouping linear."""


class Coordinator:
    def __init__(
        self, folder: JobFolder, record: JobRecord, backend: Backend, predecessor: Term | None
    ) -> None:
        self._spec, self._token = record.spec, record.token
        self._backend = backend
        self._journal = Journal(folder)
        self._term = predecessor.number + 1 if predecessor else 0
        self._core = Membership(record.spec, self._term)
        self._process = processes.identify(os.getpid())
        self._agents: dict[int, Stream] = {}
        self._news = asyncio.Event()
        self._decided = asyncio.Condition()
        self._resizes: set[asyncio.Task[object] | None] = set()
        self._now = 0.0
        self._read_clock_at = time.monotonic()
        if predecessor:
            self._journal.announce("the coordinator died, and a new one took over")
            self._core.inherit(((w.index, w.attempt) for w in predecessor.workers), self._clock())
            self._core.suspending = predecessor.suspending
        if not self._core.workers:
            self._core.scale(max(self._journal.status.workers, self._spec.min_workers))

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, self._suspend)
        host = self._backend.listen_host
        server = await asyncio.start_server(self._serve, host, 0, backlog=socket.SOMAXCONN)
        finish = await self._preside((host, server.sockets[0].getsockname()[1]))
        self._journal.status.step = max(self._journal.status.step, self._core.progress.step)
        server.close()
        await self._backend.close()
        self._journal.close(finish)
        async with self._decided:
            self._decided.notify_all()
        await asyncio.gather(*filter(None, self._resizes), return_exceptions=True)

    async def _preside(self, address: tuple[str, int]) -> Finish:
        core = self._core
        polled_at = saved_at = -_SAVE_EVERY
        while True:
            self._news.clear()
            now = self._clock()
            if now - polled_at >= _TICK:
                polled_at = now
                for gone in self._backend.collect_ended():
                    core.on_agent_gone(gone.index, gone.attempt, now)
            actions = core.decide(now)
            for action in actions:
                self._do(action)
            if core.outcome:
                return core.outcome
            workers = self._backend.workers()
            self._journal.save_term(
                Term(self._term, address, self._process, workers, core.suspending)
            )
            if now - saved_at >= _SAVE_EVERY or any(isinstance(a, Announce) for a in actions):
                saved_at = now
                self._describe()
                self._journal.save()
            async with self._decided:
                self._decided.notify_all()
            await asyncio.sleep(min((self._clock() - now) / _DUTY_CYCLE, len(workers) / 1e4))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _TICK)

    def _clock(self) -> float:
        """Time that this process was running: its own freeze is nobody else's silence."""
        before, self._read_clock_at = self._read_clock_at, time.monotonic()
        self._now += min(self._read_clock_at - before, _LONGEST_TICK)
        return self._now

    def _do(self, action: Action) -> None:
        match action:
            case StartWorker(index, attempt):
                self._backend.start(index, attempt)
            case KillWorker(index, attempt):
                self._backend.kill(index, attempt)
            case SendOrders(index, orders) if index in self._agents:
                self._agents[index].send(orders)
            case Announce(message, pause):
                self._journal.announce(message, pause)

    def _describe(self) -> None:
        core, status, now = self._core, self._journal.status, self._clock()
        if core.outcome:
            return
        status.status, status.message = summary.job_state(core, now)
        if self._resizes and status.status is State.RUNNING:
            status.status = State.SCALING
        status.workers, status.world_size = len(core.staying), summary.world_size(core, now)
        if core.progress.step:
            status.step, status.loss = core.progress.step, core.progress.loss
        status.total_steps = core.progress.total_steps
        throughput = core.chronicle.throughput
        status.samples_per_second = throughput.current if status.world_size else None
        status.samples_per_second_by_size = status.samples_per_second_by_size | throughput.by_size
        pids = {w.attempt: w.process.pid for w in self._backend.workers() if w.process}
        launcher = self._spec.launcher_name
        status.instances = [Instance(launcher, "launcher", "RUNNING", status.node, os.getpid())]
        for worker, (state, note) in summary.worker_states(core, now).items():
            name, node = self._spec.worker_name(worker.index), self._backend.node(worker.index)
            status.instances.append(
                Instance(name, "worker", state, node, pids.get(worker.attempt), note)
            )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        with contextlib.suppress(OSError):
            await stream.admit(self._token)
            first = await stream.receive(WorkerReport | Request)
            if isinstance(first, WorkerReport):
                await self._serve_agent(stream, first)
            else:
                await self._serve_client(stream, first)
        await stream.close()

    async def _serve_agent(self, stream: Stream, message: WorkerReport | Output | Note) -> None:
        assert isinstance(message, WorkerReport)
        index, attempt = message.index, message.attempt
        worker = self._core.find(index, attempt)
        if worker is None:
            stream.send(Orders(0, (), quit=True))
            return
        self._agents[index] = stream
        try:
            while True:
                if isinstance(message, Output):
                    self._journal.print(log.Line(worker.name, message.stream, message.text))
                elif isinstance(message, Note):
                    self._core.chronicle.say(message.text)
                    self._news.set()
                elif self._core.on_report(message, self._clock()):
                    self._news.set()
                message = await stream.receive(WorkerReport | Output | Note)
        finally:
            if self._agents.get(index) is stream:
                del self._agents[index]
                self._core.on_agent_gone(index, attempt, self._clock())
                self._news.set()

    async def _serve_client(self, stream: Stream, request: Request) -> None:
        reply = Reply()
        match request:
            case GetStatus():
                self._describe()
                stream.send(self._journal.status)
                return
            case Suspend():
                self._suspend()
            case Abort(reason):
                self._core.fail(reason)
                self._news.set()
            case Scale():
                self._resizes.add(asyncio.current_task())
                try:
                    await self._scale(request)
                except ShoalError as error:
                    reply = Reply(str(error), isinstance(error, UsageError))
                finally:
                    self._resizes.discard(asyncio.current_task())
                self._describe()
                self._journal.save()
        stream.send(reply)

    def _suspend(self) -> None:
        self._core.suspending = True
        self._news.set()

    async def _scale(self, request: Scale) -> None:
        core = self._core
        if core.suspending or core.outcome:
            raise UsageError(f"job {self._spec.name} is stopping")
        size = request.count + (len(core.staying) if request.relative else 0)
        self._spec.check_size(size)
        self._backend.check_capacity(size)
        changed = core.scale(size)
        core.chronicle.say(f"scaling to {plural(size, 'worker')}" if changed else None)
        self._news.set()

        def pending() -> list[Worker]:
            return [worker for worker in changed if not summary.is_settled(core, worker, self._now)]

        def is_decided() -> bool:
            return bool(core.outcome) or all(map(_keeps_dying, pending()))

        await self._wait_until(is_decided, request.timeout)
        for worker in changed:
            if refusal := core.refusals.pop(worker, None):
                raise ShoalError(f"{worker.name} was refused: {refusal}")
        late = pending()
        if late and core.outcome:
            raise ShoalError(f"job {self._spec.name} ended before it had {plural(size, 'worker')}")
        if late and all(worker.leaving for worker in late):
            raise ShoalError(
                f"{name_some(late)} had not left after {request.timeout:g} s, and will at the "
                "end of the current step"
            )
        if late:
            reason = f"did not join within {request.timeout:g} s"
            if dying := next(filter(_keeps_dying, late), None):
                reason = f"could not start: it {dying.last_death}"
            for worker in late:
                worker.leaving = worker.leaving or "was withdrawn before it joined"
            self._news.set()
            raise ShoalError(
                f"{name_some(late)} {reason}; the job goes on without. "
                f"See `shoal logs {self._spec.name}`"
            )

    async def _wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._decided:
                await self._decided.wait_for(condition)


def _keeps_dying(worker: Worker) -> bool:
    return not worker.leaving and worker.crashes >= _TRIES_TO_START
