"""The coordinator's connections to its agents."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from shoal.backends.base import Backend
from shoal.common.control.messages import (
    PROTOCOL,
    FromAgent,
    GetStacks,
    Heartbeat,
    Hello,
    Metrics,
    Note,
    Output,
    Rewind,
    Shutdown,
    Stacks,
    ToAgent,
    Welcome,
)
from shoal.common.control.stream import Stream
from shoal.common.control.waiting import wait_for_event
from shoal.common.job import log
from shoal.common.job.term import Term
from shoal.controlplane.coordinator.status_writer import StatusWriter
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.roster import Worker

_OPENING_POLL = 0.25
_TIME_FOR_STACKS = 5.0
_MOST_UNSENT = 1 << 16


@dataclass
class _Connection:
    stream: Stream
    hello: Hello


class AgentConnections:
    def __init__(
        self,
        core: Membership,
        backend: Backend,
        status_writer: StatusWriter,
        welcome: tuple[Term, str],
        clock: Callable[[], float],
        on_news: Callable[[], None],
    ) -> None:
        self._core, self._backend, self._status_writer = core, backend, status_writer
        self._welcome, self._clock, self._on_news = welcome, clock, on_news
        self._connections: dict[int, _Connection] = {}
        self._spares: set[Stream] = set()
        self._stacks: dict[Worker, asyncio.Future[Stacks]] = {}
        self._collecting = asyncio.Lock()
        self._all_hung_up = asyncio.Event()
        self._shutdown: Shutdown | None = None

    def send(self, index: int, message: ToAgent) -> None:
        worker, connection = self._core.workers.get(index), self._connections.get(index)
        if worker and connection and connection.hello.attempt == worker.attempt:
            connection.stream.send(message)

    def broadcast(self, message: Heartbeat | Note) -> None:
        for stream in self._streams():
            if stream.unsent < _MOST_UNSENT:  # A frozen agent reads nothing.
                stream.send(message)

    async def collect_stacks(self) -> str:
        workers, loop = list(self._core.workers.values()), asyncio.get_running_loop()
        async with self._collecting:
            self._stacks = {w: loop.create_future() for w in workers if w.is_connected}
            for worker in self._stacks:
                self.send(worker.index, GetStacks())
            if self._stacks:
                await asyncio.wait(self._stacks.values(), timeout=_TIME_FOR_STACKS)
            sections = []
            for worker in workers:
                answer = self._stacks.get(worker)
                found = answer.result().by_rank if answer and answer.done() else []
                sections += [f"{worker.name}, rank {rank}:\n{text}" for rank, text in found]
                sections += (
                    [] if found else [f"{worker.name}:\nIt is starting, or does not answer."]
                )
        return "\n\n".join(sections)

    def dismiss(self, index: int, attempt: int) -> None:
        """An agent that was given up for dead may yet wake, and must then ask anew."""
        if (connection := self._connections.get(index)) and connection.hello.attempt == attempt:
            self._connections.pop(index).stream.close()

    async def shut_down(self, shutdown: Shutdown, timeout: float) -> None:
        self._shutdown = shutdown
        for stream in self._streams():
            stream.send(shutdown)
        if self._connections:
            self._all_hung_up.clear()
            await wait_for_event(self._all_hung_up, timeout)

    async def serve(self, stream: Stream, hello: Hello) -> None:
        worker = await self._enrol(stream, hello)
        if worker is None:
            return
        index, old = worker.index, self._connections.get(worker.index)
        if old and old.hello.attempt == hello.attempt and old.hello.call > hello.call:
            return
        connection = self._connections[index] = _Connection(stream, hello)
        self._backend.on_hello(index, hello)
        if stream.crosses_hosts:
            self._core.launches.learn_own_host(stream.local_host)
        stream.send(Welcome(index, *self._welcome))
        if old:
            old.stream.close()
        try:
            while True:
                self._hear(worker, await stream.receive(FromAgent))
        finally:
            if self._connections.get(index) is connection:
                del self._connections[index]
                self._backend.on_hang_up(hello.attempt)
                self._core.on_agent_gone(index, hello.attempt, self._clock())
                self._on_news()
            if not self._connections:
                self._all_hung_up.set()

    async def _enrol(self, stream: Stream, hello: Hello) -> Worker | None:
        """A spare waits here until there is room for it."""
        if hello.protocol != PROTOCOL:
            stream.send(Shutdown("has another version of Shoal than the job's coordinator"))
            return None
        try:
            while not stream.is_over:
                answer = self._shutdown or self._core.on_hello(hello, self._clock())
                if isinstance(answer, Worker):
                    return answer
                if isinstance(answer, Shutdown):
                    stream.send(answer)
                    return None
                if stream not in self._spares:
                    self._spares.add(stream)
                    stream.send(Note(f"waiting for a place, since {answer}"))
                await asyncio.sleep(_OPENING_POLL)
        finally:
            self._spares.discard(stream)
        return None

    def _hear(self, worker: Worker, message: FromAgent) -> None:
        if isinstance(message, Output):
            self._status_writer.print(log.Line(worker.name, message.stream, message.text))
        elif isinstance(message, Metrics | Rewind):
            self._status_writer.metrics_relay.take(message)
        elif isinstance(message, Stacks):
            if (answer := self._stacks.get(worker)) and not answer.done():
                answer.set_result(message)
        elif isinstance(message, Note):
            self._core.event_log.say(message.text)
            self._on_news()
        elif self._core.on_report(message, self._clock()):
            self._on_news()

    def _streams(self) -> list[Stream]:
        return [*(connection.stream for connection in self._connections.values()), *self._spares]
