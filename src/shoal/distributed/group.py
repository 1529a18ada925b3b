"""The replicas of one generation, each connected to rank 0.

Only small things cross this star: reports, verdicts, votes, and the state for a newcomer. It
takes one connection per replica to form, and any death closes one of them at once.
"""

import itertools
import os
import queue
import select
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from shoal.common import network
from shoal.common.control import wire
from shoal.common.control.connection import Connection, Wait, wait_at_most
from shoal.common.control.messages import Assignment
from shoal.common.linux import wait_for_wakeup
from shoal.distributed.topic import AnyTopic, Connecting
from shoal.distributed.transport import reaching_a_peer
from shoal.errors import ShoalError

_PEER_LIMIT = 1 << 34
_OUT_OF_BAND = -1
"""In place of a rank."""

R = TypeVar("R")
V = TypeVar("V")


class _Report(Struct, array_like=True):
    topic: AnyTopic
    body: msgspec.Raw


class _Verdict(Struct, array_like=True):
    error: str
    body: msgspec.Raw


class PeerListener:
    """Where a replica receives the others, should it ever be rank 0."""

    def __init__(self, host: str, token: str, port: int = 0) -> None:
        self.token = token
        self.on_out_of_band: Callable[[Connection], object] = Connection.close
        """Takes over the connection of a replica that is in no group yet, in another thread."""
        self._listener = network.listen(host, port)
        self.port: int = self._listener.getsockname()[1]
        self._arrivals: queue.SimpleQueue[tuple[int, int, Connection]] = queue.SimpleQueue()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._waiting: dict[tuple[int, int], Connection] = {}
        threading.Thread(target=self._accept, name="shoal-listener", daemon=True).start()

    @reaching_a_peer()
    def connect(self, assignment: Assignment, wait: Wait) -> list[Connection]:
        """Rank 0's links to the others, or another rank's to rank 0."""
        if assignment.rank == 0:
            return self._gather(assignment.generation, assignment.size, wait)
        link = Connection.dial(assignment.leader, self.token, wait)
        link.send((assignment.generation, assignment.rank))
        return [link]

    def dial_out_of_band(self, assignment: Assignment, wait: Wait) -> Connection:
        """A connection to the `on_out_of_band` of rank 0."""
        link = Connection.dial(assignment.leader, self.token, wait_at_most(wire.HANDSHAKE_TIMEOUT))
        link.send((assignment.generation, _OUT_OF_BAND))
        link.wait = wait
        return link

    def _gather(self, generation: int, size: int, wait: Wait) -> list[Connection]:
        """Ranks 1 and up, in order. Early arrivals for a later generation keep their place."""
        for key in [key for key in self._waiting if key[0] < generation]:
            self._waiting.pop(key).close()
        for rank in range(1, size):
            while (generation, rank) not in self._waiting:
                if self._arrivals.empty():
                    wait(self._wakeup, select.POLLIN)
                    wait_for_wakeup(self._wakeup)
                else:
                    their_generation, their_rank, connection = self._arrivals.get()
                    self._waiting[their_generation, their_rank] = connection
        return [self._waiting.pop((generation, rank)) for rank in range(1, size)]

    def _accept(self) -> None:
        for sock in network.callers(self._listener):
            threading.Thread(target=self._admit, args=(sock,), daemon=True).start()

    def _admit(self, sock: socket.socket) -> None:
        try:
            connection = Connection(sock, wait_at_most(wire.HANDSHAKE_TIMEOUT))
            connection.admit(self.token)
            generation, rank = connection.receive(tuple[int, int])
        except OSError:
            sock.close()
            return
        if rank == _OUT_OF_BAND:
            self.on_out_of_band(connection)
            return
        self._arrivals.put((generation, rank, connection))
        os.eventfd_write(self._wakeup, 1)


class Group:
    """Every method raises ConnectionError if the group breaks, or if `wait` gives it up."""

    def __init__(self, rank: int, size: int, links: list[Connection], wait: Wait) -> None:
        self.rank = rank
        self.size = size
        self._links = links
        self.wait_with(wait)

    @classmethod
    def form(
        cls, assignment: Assignment, peer_listener: PeerListener | None, wait: Wait
    ) -> "Group":
        assert assignment.rank is not None
        links = peer_listener.connect(assignment, wait) if peer_listener else []
        return cls(assignment.rank, assignment.size, links, wait)

    @property
    def local_host(self) -> str:
        """The address by which this replica is connected to the others."""
        return min((link.local_host for link in self._links), key=network.is_loopback)

    def wait_with(self, wait: Wait) -> None:
        self.wait = wait
        for link in self._links:
            link.wait = wait

    @reaching_a_peer()
    def agree(
        self, topic: AnyTopic, report: R, decide: Callable[[list[R]], V], kinds: tuple[Any, Any]
    ) -> V:
        """Rank 0 turns everyone's report into a verdict for all; `kinds` are their two types.

        If replicas bring different topics, or `decide` raises ShoalError, all raise it.
        """
        if self.size == 1:
            return decide([report])
        if self.rank:
            self._links[0].send(_Report(topic, _raw(report)))
            answer = self._links[0].receive(_Verdict, _PEER_LIMIT)
            if answer.error:
                raise ShoalError(answer.error)
            theirs: V = wire.parse(answer.body, kinds[1])
            return theirs
        reports = [link.receive(_Report, _PEER_LIMIT) for link in self._links]
        try:
            for rank, other in enumerate(reports, start=1):
                if other.topic != topic:
                    raise ShoalError(self._disagreement(topic, rank, other.topic))
            verdict = decide([report, *(wire.parse(other.body, kinds[0]) for other in reports)])
        except ShoalError as error:
            self._tell_all(_Verdict(str(error), _raw(None)))
            raise
        self._tell_all(_Verdict("", _raw(verdict)))
        return verdict

    def share(self, value: R, kind: Any) -> list[R]:
        """Everyone's value, by rank."""
        return self.agree(Connecting(), value, list, (kind, list[kind]))

    @reaching_a_peer()
    def barrier(self) -> None:
        mark = memoryview(bytearray(1))
        if self.rank:
            self._links[0].write(mark)
        for link in self._links:
            link.read_into(mark)
        if not self.rank:
            for link in self._links:
                link.write(mark)

    def hand_out(self, ranks: list[int], header: object, blocks: Iterable[memoryview]) -> None:
        """From rank 0. The others call `take_header`, then `take_block` for each block."""
        links = [self._links[rank - 1] for rank in ranks]
        for block in itertools.chain([memoryview(wire.frame(header))], blocks):
            with reaching_a_peer():
                for link in links:
                    link.write(block)

    @reaching_a_peer()
    def take_header(self, kind: Any) -> Any:
        return self._links[0].receive(kind, _PEER_LIMIT)

    @reaching_a_peer()
    def take_block(self, target: memoryview) -> None:
        self._links[0].read_into(target)

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _disagreement(self, ours: AnyTopic, rank: int, theirs: AnyTopic) -> str:
        return (
            f"the replicas disagree: rank 0 is {ours} while rank {rank} is {theirs}. "
            "Every replica must reach the same `break` and the same calls of `run`, so decide "
            "by `step.loss`, `step.totals` or `run.broadcast`, never by a replica's own values"
        )

    def _tell_all(self, verdict: _Verdict) -> None:
        frame = wire.frame(verdict)
        for link in self._links:
            link.write(frame)


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))
