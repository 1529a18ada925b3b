"""Replicas of one host read each other's flat buffers in place."""

import contextlib
import os

import torch
from torch import Tensor

from shoal.common.linux import Segment, SegmentName, map_segment
from shoal.distributed.group import Group
from shoal.distributed.transport import Arrival, Receive, Send, reaching_a_peer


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
    """Nothing is sent, so the caller puts a barrier between a peer's writing and this reading."""

    name = "shm"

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
        neighbours = [{p for p in reach[rank] if rank in reach[p]} for rank in range(group.size)]
        self.peers = frozenset(neighbours[group.rank])
        self.links_anyone = any(neighbours)
        self.links_everyone = all(len(found) == group.size - 1 for found in neighbours)

    def swap(self, sends: list[Send], receives: list[Receive]) -> Arrival:
        return lambda: list(map(self._read, receives))

    def close(self) -> None:
        pass

    def _read(self, receive: Receive) -> Tensor:
        assert receive.buffer is not None
        values = receive.piece.of(self._mappings.open(receive.buffer))
        return values if receive.into is None else receive.into.copy_(values)
