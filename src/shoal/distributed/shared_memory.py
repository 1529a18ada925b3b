"""Replicas of one host read each other's flat buffers in place."""

import contextlib
import os
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.common.linux import Segment, SegmentName, map_segment
from shoal.distributed.group import Group
from shoal.distributed.layout import Piece
from shoal.distributed.routes import Hosts
from shoal.distributed.transport import Arrival, Receive, Send, Transport, reaching_a_peer

_SIGNAL = struct.Struct("qq48p")
"""A segment's name."""


class Mappings:
    """Peers' buffers stay mapped across generations, since faulting pages in again is slow."""

    def __init__(self) -> None:
        self._mapped: dict[SegmentName, Tensor] = {}

    def open(self, name: SegmentName) -> Tensor:
        if name not in self._mapped:
            with reaching_a_peer():
                self._mapped[name] = torch.frombuffer(map_segment(name), dtype=torch.uint8)
        return self._mapped[name]

    def keep_only(self, names: set[SegmentName | None]) -> None:
        self._mapped = {name: memory for name, memory in self._mapped.items() if name in names}


class SharedMemory:
    """No values are sent. With `signals`, a message says that they are written, and where. Without,
    the caller puts a barrier between a peer's writing and this reading."""

    name = "shm"
    has_channels = False

    def __init__(self, group: Group, mappings: Mappings, *, enabled: bool) -> None:
        """Collective. Two replicas count as neighbours if each can map a segment of the other's."""
        self._mappings = mappings
        probe = Segment(os.sysconf("SC_PAGE_SIZE"))
        reachable = []
        for rank, name in enumerate(group.share(probe.name, SegmentName)):
            if enabled and rank != group.rank:
                with contextlib.suppress(OSError):
                    map_segment(name).close()
                    reachable.append(rank)
        reach = [set(ranks) for ranks in group.share(reachable, list[int])]
        self.hosts = _find_hosts(reach)
        self.peers = frozenset(next(h for h in self.hosts if group.rank in h)) - {group.rank}
        self.links_anyone = len(self.hosts) < group.size
        self.signals: Transport | None = None

    def swap(self, sends: list[Send], receives: list[Receive], channel: int = 0) -> Arrival:
        if not self.signals:
            return lambda: [self._read(receive, receive.buffer) for receive in receives]
        piece = Piece(0, _SIGNAL.size, torch.uint8)
        arrival = self.signals.swap(
            [Send(send.peer, _signal(send.buffer)) for send in sends],
            [Receive(receive.peer, None, piece, None) for receive in receives],
            channel,
        )
        return lambda: list(map(self._read, receives, map(_name_in, arrival())))

    def drain(self, on_progress: Callable[[], object]) -> None:
        pass

    def close(self) -> None:
        pass

    def _read(self, receive: Receive, buffer: SegmentName | None) -> Tensor:
        assert buffer is not None
        values = receive.piece.of(self._mappings.open(buffer))
        return values if receive.into is None else receive.into.copy_(values)


def _find_hosts(reach: list[set[int]]) -> Hosts:
    """Groups in which each can map the memory of every other."""
    hosts: Hosts = []
    for rank, reached in enumerate(reach):
        fitting = (h for h in hosts if all(p in reached and rank in reach[p] for p in h))
        if reached and (host := next(fitting, None)):
            host.append(rank)
        else:
            hosts.append([rank])
    return hosts


def _signal(name: SegmentName | None) -> Tensor:
    assert name is not None
    packed = _SIGNAL.pack(name.pid, name.fd, name.label.encode())
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _name_in(signal: Tensor) -> SegmentName:
    pid, fd, label = _SIGNAL.unpack(bytes(signal.tolist()))
    return SegmentName(pid, fd, label.decode())
