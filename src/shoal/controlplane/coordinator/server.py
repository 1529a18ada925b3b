"""Feeds the membership core with messages and time, and does what it decides."""

import asyncio
import contextlib
import logging
import socket
import time
from pathlib import Path

from msgspec.structs import replace

from shoal.backends.base import (
    Backend,
    Cancelled,
    Ended,
    Expiring,
    News,
    Recalled,
    Refill,
    Reinstated,
)
from shoal.common.control.messages import (
    RETIRE_SIGNAL,
    Abort,
    GetStacks,
    GetStatus,
    Heartbeat,
    Hello,
    Note,
    Reply,
    Request,
    Scale,
    Shutdown,
    Suspend,
)
from shoal.common.control.stream import Stream
from shoal.common.control.waiting import wait_for_event
from shoal.common.job import output, saved
from shoal.common.job.status import State
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Cause, Result
from shoal.common.linux import STOP_SIGNALS
from shoal.common.network import is_loopback
from shoal.controlplane.coordinator.agent_connections import AgentConnections
from shoal.controlplane.coordinator.lease_holder import LeaseHolder
from shoal.controlplane.coordinator.reporter import Reporter
from shoal.controlplane.coordinator.sizing import Sizing
from shoal.controlplane.coordinator.status_writer import StatusWriter
from shoal.controlplane.membership.actions import (
    Action,
    Announce,
    Finish,
    KillWorker,
    SendOrders,
    StartWorker,
)
from shoal.controlplane.membership.core import Membership
from shoal.errors import ShoalError, UsageError

_TICK = 0.1
_SAVE_EVERY = 1.0
_HEARTBEATS_PER_TIMEOUT = 4
_LONGEST_TICK = 0.5
_TIME_TO_LEAVE = 3.0
_DUTY_CYCLE = 0.25
"""Deciding takes time in proportion to the workers, and so does the stream of their reports.
Resting in proportion too keeps a large job's regrouping linear."""

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, folder: JobFolder, record: JobRecord, backend: Backend, lease_holder: LeaseHolder
    ) -> None:
        self._spec, self._token = record.spec, record.token
        self._backend, self._lease_holder = backend, lease_holder
        self._status_writer = StatusWriter(folder)
        self._news = asyncio.Event()
        self._is_retiring = False
        self._decided = asyncio.Condition()
        self._resizes: set[asyncio.Task[object] | None] = set()
        self._now = 0.0
        self._read_clock_at = time.monotonic()
        term = lease_holder.term
        core = self._core = Membership(record.spec, term.number)
        self._reporter = Reporter(core, backend, self._status_writer.status)
        self._sizing = Sizing(core, backend, lease_holder)
        welcome = replace(term, workers=()), record.copy
        self._agents = AgentConnections(
            core, backend, self._status_writer, welcome, self._clock, self._news.set
        )
        if not (self._spec.rendezvous and is_loopback(self._spec.rendezvous.endpoint[0])):
            core.launches.learn_own_host(term.hosts[0])  # A guess, until another host calls.
        core.inherit(term, self._clock())
        self._output = self._unshared_output()
        if self._output and not core.checkpoints.furthest:
            core.checkpoints.furthest = saved.recall(self._output)
        if term.follows_a_loss:
            self._status_writer.announce(
                f"the coordinator was lost, and a new one took over on {socket.gethostname()}"
            )
        elif backend.outlives_its_host:
            self._status_writer.announce(f"the coordinator runs on {socket.gethostname()}")
        self._sizing.begin()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        on_signal = self._news.set if self._backend.outlives_its_host else self._suspend
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, on_signal)
        loop.add_signal_handler(RETIRE_SIGNAL, self._retire)
        listener = self._lease_holder.listener
        server = await asyncio.start_server(self._serve, sock=listener, backlog=socket.SOMAXCONN)
        async with asyncio.TaskGroup() as group:
            duties = [
                group.create_task(duty) for duty in (self._lease_holder.keep(), self._heartbeat())
            ]
            finish = await self._run_until_finished()
            await self._wait_for_the_last_checkpoint()
            await self._end(finish, server)
            for duty in duties:
                duty.cancel()

    async def _run_until_finished(self) -> Finish:
        core = self._core
        polled_at = saved_at = -_SAVE_EVERY
        remembered = self._lease_holder.term.saved
        while True:
            self._news.clear()
            await self._wait_for_the_lease()
            now = self._clock()
            if now - polled_at >= _TICK:
                polled_at = now
                for news in self._backend.poll():
                    self._take_in(news, now)
            if is_due := now - saved_at >= _SAVE_EVERY:
                self._guard_the_output()
            for worker in core.workers.values():
                if worker.leaves_for(Cause.SIGNAL):
                    self._backend.on_signal(worker.attempt)
            self._sizing.advance(now)
            core.exit_policy.may_get_workers = self._backend.is_busy
            actions = core.decide(now)
            for action in actions:
                self._do(action)
            if core.checkpoints.furthest != remembered and self._output:
                remembered = core.checkpoints.furthest
                await asyncio.to_thread(saved.remember, self._output, core.checkpoints.furthest)
            workers = self._backend.workers()
            core.preemptible = {worker.attempt for worker in workers if worker.is_preemptible}
            self._lease_holder.adopt(
                core.recorded_in(replace(self._lease_holder.term, workers=workers))
            )
            if core.exit_policy.outcome:
                return core.exit_policy.outcome
            if is_due or any(isinstance(action, Announce) for action in actions):
                saved_at = now
                self._describe()
                self._status_writer.save()
            async with self._decided:
                self._decided.notify_all()
            is_settled = not (self._backend.is_busy or core.exit_policy.may_get_workers)
            if self._is_retiring and is_settled and core.has_a_successor:
                await self._lease_holder.vacate()
            await asyncio.sleep(min((self._clock() - now) / _DUTY_CYCLE, len(workers) / 1e4))
            await wait_for_event(self._news, _TICK)

    async def _wait_for_the_last_checkpoint(self) -> None:
        exit_policy = self._core.exit_policy
        if writer := exit_policy.find_last_writer(self._clock()):
            self._do(Announce(f"failing, once {writer.name} has finished its checkpoint"))
            self._status_writer.save()
            while exit_policy.find_last_writer(self._clock()):
                await asyncio.sleep(_TICK)

    async def _end(self, finish: Finish, server: asyncio.Server) -> None:
        """A worker that the job started is gone before the job counts as ended. One that a user
        started ends after that, so that the user's next command finds the job over."""
        status = self._status_writer.status
        self._reporter.note_progress(self._clock())
        if self._spec.spans_hosts and not self._spec.rendezvous:
            await self._agents.shut_down(Shutdown(), _TIME_TO_LEAVE)
        await self._backend.close()
        trouble = await asyncio.to_thread(self._status_writer.metrics_relay.close)
        if trouble and finish.state is State.SUCCEEDED:
            finish = Finish(
                State.FAILED, 1, f"the weights are saved, but the metrics are not: {trouble}"
            )
        if launcher := self._lease_holder.term.launcher:
            self._status_writer.hand_back(finish, self._spec, launcher)
        else:
            self._status_writer.close(finish)
        result = Result(finish.state, finish.exit_code, finish.message)
        self._lease_holder.record(ended=True, workers=(), result=result)
        await self._lease_holder.renew()
        server.close()
        async with self._decided:
            self._decided.notify_all()
        await asyncio.gather(*filter(None, self._resizes), return_exceptions=True)
        if self._spec.rendezvous:
            shutdown = Shutdown(exit_code=finish.exit_code, status=status)
            await self._agents.shut_down(shutdown, _TIME_TO_LEAVE)

    async def _wait_for_the_lease(self) -> None:
        has_complained = False
        while not self._lease_holder.is_held:
            if self._lease_holder.trouble and not has_complained:
                has_complained = True
                self._do(
                    Announce(f"no worker can join or leave while {self._lease_holder.trouble}")
                )
            await asyncio.sleep(_TICK)
        self._lease_holder.trouble = ""

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(min(self._spec.liveness_timeout / _HEARTBEATS_PER_TIMEOUT, 1.0))
            if self._lease_holder.is_held:
                brief = replace(self._status_writer.status, instances=[], events=[])
                self._agents.broadcast(Heartbeat(brief if self._spec.rendezvous else None))

    def _clock(self) -> float:
        """Time that this process was running: its own freeze is nobody else's silence."""
        before, self._read_clock_at = self._read_clock_at, time.monotonic()
        self._now += min(self._read_clock_at - before, _LONGEST_TICK)
        return self._now

    def _take_in(self, news: News, now: float) -> None:
        core = self._core
        logger.debug("the backend says %s", news)
        match news:
            case Ended(record, explanation):
                core.on_agent_gone(record.index, record.attempt, now, explanation)
            case Recalled(record, reason):
                core.on_recall(record.index, record.attempt, reason)
            case Expiring(record):
                core.on_expiry(record.index, record.attempt)
            case Cancelled(record):
                core.on_cancel(record.index, record.attempt, now)
                self._sizing.on_cancelled()
            case Reinstated():
                self._sizing.on_reinstated()
            case Refill():
                self._sizing.fit_to_capacity()
            case str():
                core.event_log.say(news)

    def _unshared_output(self) -> Path | None:
        """The output folder, if hosts may each have their own."""
        location = self._status_writer.status.output_dir
        return Path(location) if self._spec.spans_hosts and not output.is_url(location) else None

    def _guard_the_output(self) -> None:
        try:
            self._lease_holder.claim_output(self._status_writer.status.output_dir)
        except UsageError as error:
            self._core.exit_policy.abort(str(error))

    def _do(self, action: Action) -> None:
        logger.debug("%s", action)
        match action:
            case StartWorker(index, attempt):
                self._backend.start(index, attempt)
            case KillWorker(index, attempt):
                self._backend.kill(index, attempt)
                self._agents.dismiss(index, attempt)
            case SendOrders(index, orders):
                self._agents.send(index, orders)
            case Announce(message, pause, change):
                self._status_writer.announce(message, pause, change)
                if self._spec.rendezvous:
                    self._agents.broadcast(Note(message))

    def _describe(self) -> None:
        if not self._core.exit_policy.outcome:
            self._reporter.describe(self._clock(), is_resizing=bool(self._resizes))
            self._status_writer.status.autoscale = self._sizing.autoscaling.describe()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Stream(reader, writer)) as stream, contextlib.suppress(OSError):
            await stream.admit(self._token)
            first = await stream.receive(Hello | Request)
            if isinstance(first, Hello):
                await self._agents.serve(stream, first)
            else:
                await self._serve_client(stream, first)

    async def _serve_client(self, stream: Stream, request: Request) -> None:
        reply = Reply()
        match request:
            case GetStatus():
                self._describe()
                stream.send(self._status_writer.status)
                return
            case GetStacks():
                reply = Reply(text=await self._agents.collect_stacks())
            case Suspend() if self._core.exit_policy.cannot_save:
                reply = Reply(
                    f"job {self._spec.name} trains on: {self._core.exit_policy.cannot_save}"
                )
            case Suspend():
                self._core.exit_policy.suspending = True
                self._news.set()
            case Abort(reason):
                self._core.exit_policy.abort(reason)
                self._news.set()
            case Scale():
                self._resizes.add(asyncio.current_task())
                try:
                    await self._scale(request)
                except ShoalError as error:
                    reply = Reply.refusing(error)
                finally:
                    self._resizes.discard(asyncio.current_task())
                    self._news.set()
                self._describe()
                if self._lease_holder.is_held:
                    self._status_writer.save()
        stream.send(reply)

    def _retire(self) -> None:
        """Nobody will be left to ask for a worker that is backing off, so it is asked for now."""
        self._is_retiring = True
        for worker in self._core.workers.staying:
            worker.start_after = 0.0
        self._news.set()

    def _suspend(self) -> None:
        self._core.exit_policy.suspending, self._core.exit_policy.may_train_on = True, False
        self._news.set()

    async def _scale(self, request: Scale) -> None:
        resize = self._sizing.accept(request)
        self._news.set()
        await self._lease_holder.renew()  # A size that was accepted outlives this process.
        if not request.timeout:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.timeout), self._decided:
                await self._decided.wait_for(lambda: resize.is_decided(self._now))
        try:
            remarks = {w.attempt: self._backend.remark(w) for w in self._backend.workers()}
            resize.conclude(self._now, request.timeout, remarks)
        except ShoalError:
            self._sizing.on_failed_resize()
            raise
