"""Finishing the sum: each replica folds one slice of all partial sums, then all fetch all slices.

That moves about the bytes of a ring all-reduce, but the order of additions is the tree's, not the
ring's.
"""

import contextlib
import os
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from shoal.distributed import tree
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.group import Group
from shoal.distributed.layout import Piece
from shoal.distributed.partial import Offer, PartialSum
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.shared_memory import Mappings, SharedMemory
from shoal.distributed.transport import Arrival, Send, Receive, Transport
from shoal.distributed.tree import Node
from shoal.errors import UsageError

_CHUNK = {"shared": 4 << 20, "cpu": 4 << 20, "cuda": 64 << 20}
_IN_FLIGHT = 2


def wants_shared_memory() -> bool:
    choice = os.environ.get("SHOAL_TRANSPORT", "auto").lower()
    if choice not in ("auto", "shm", "gloo"):
        raise UsageError(f"SHOAL_TRANSPORT is {choice!r}; it can be auto, shm or gloo")
    return choice != "gloo"


class Communicator:
    """One generation's transports: shared memory where it works, torch.distributed elsewhere."""

    def __init__(self, group: Group, device: torch.device, host: str, mappings: Mappings) -> None:
        """Collective."""
        self.group = group
        self.device = device
        self._mappings = mappings
        enabled = device.type == "cpu" and wants_shared_memory()
        self.near = SharedMemory(group, mappings, enabled=enabled)
        self.far: Transport | None = None
        if not self.near.links_everyone:
            peers = frozenset(range(group.size)) - self.near.peers - {group.rank}
            self.far = ProcessGroupTransport(group, peers, device, host)

    def finish(
        self, partial: PartialSum, offers: list[Offer], present: bytes, scale: float
    ) -> None:
        """Leave `scale` times the sum of all micro-batches in the first of `partial.slabs`."""
        self._mappings.keep_only({name for offer in offers for name in offer.slabs})
        reduction = _Reduction(self, partial, offers, present, scale)
        if self.far is None:
            reduction.fold_own_slice()
        else:
            stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

            def work() -> None:
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    reduction.fold_own_slice()
                if stream:
                    stream.synchronize()

            AbortableWork(work).result(self.group.wait, lambda: reduction.arrivals)
        if self.near.links_anyone:
            self.group.barrier()
            reduction.fetch_neighbours_slices()

    def close(self) -> None:
        if self.far:
            self.far.close()


class _Reduction:
    def __init__(
        self,
        communicator: Communicator,
        partial: PartialSum,
        offers: list[Offer],
        present: bytes,
        scale: float,
    ) -> None:
        self._near, self._far, self._rank = (
            communicator.near,
            communicator.far,
            communicator.group.rank,
        )
        self._partial, self._offers, self._scale = partial, offers, scale
        self.arrivals = 0
        self._total = partial.slabs[0].memory
        chunk = _CHUNK[communicator.device.type if communicator.far else "shared"]
        self._slices = partial.layout.slices(present, communicator.group.size, chunk)

    def fold_own_slice(self) -> None:
        """Piece by piece, so that one travels while the one before it is added."""
        turns = max(map(len, self._slices))
        inbound: deque[list[tuple[list[Node], Arrival]]] = deque()
        outbound = []
        for turn in range(turns + _IN_FLIGHT - 1):
            if turn < turns:
                transports = filter(None, (self._near, self._far))
                inbound.append([self._request_parts(via, turn) for via in transports])
            if (due := turn - _IN_FLIGHT + 1) >= 0:
                self._fold(due, inbound.popleft())
                if self._far:
                    outbound.append(self._swap_totals(self._far, due))
        for arrival in outbound:
            arrival()
            self.arrivals += 1

    def fetch_neighbours_slices(self) -> None:
        for turn in range(max(map(len, self._slices))):
            self._swap_totals(self._near, turn)()

    def _pieces(self, rank: int, turn: int) -> list[Piece]:
        """One piece, or none if the rank's slice has ended."""
        return self._slices[rank][turn : turn + 1]

    def _own_parts(self, piece: Piece) -> Iterator[tuple[Node, Tensor]]:
        for node, slab in zip(self._partial.nodes, self._partial.slabs, strict=False):
            yield node, piece.of(slab.memory)

    def _request_parts(self, via: Transport, turn: int) -> tuple[list[Node], Arrival]:
        nodes, sends, takes = [], [], []
        for peer in sorted(via.peers):
            for piece in self._pieces(peer, turn):
                sends += [Send(peer, values) for _, values in self._own_parts(piece)]
            for piece in self._pieces(self._rank, turn):
                offer = self._offers[peer]
                nodes += offer.nodes
                takes += [
                    Receive(peer, slab, piece, None) for slab in offer.slabs[: len(offer.nodes)]
                ]
        return nodes, via.swap(sends, takes)

    def _fold(self, turn: int, requests: list[tuple[list[Node], Arrival]]) -> None:
        sums: dict[Node, Tensor] = {}
        for nodes, arrival in requests:
            sums.update(zip(nodes, arrival(), strict=True))
            self.arrivals += 1
        root = self._partial.root
        for piece in self._pieces(self._rank, turn):
            sums.update(self._own_parts(piece))
            # The total overwrites this replica's first partial sum, so it is written last.
            total = piece.of(self._total)
            if root in sums:
                total.copy_(sums[root])
            else:
                left, right = (tree.fold(half, sums, torch.add) for half in tree.halves(root))
                torch.add(left, right, out=total)
            if self._scale != 1:
                total.mul_(self._scale)

    def _swap_totals(self, via: Transport, turn: int) -> Arrival:
        sends, takes = [], []
        for peer in sorted(via.peers):
            sends += [Send(peer, piece.of(self._total)) for piece in self._pieces(self._rank, turn)]
            takes += [
                Receive(peer, self._offers[peer].slabs[0], piece, piece.of(self._total))
                for piece in self._pieces(peer, turn)
            ]
        return via.swap(sends, takes)
