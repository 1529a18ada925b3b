"""Finishing the sum: each replica adds up one slice of all partial sums, and all gather the slices.

That moves about the bytes of a ring all-reduce, but the order of additions is the tree's, not the
ring's.
"""

import itertools
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.distributed import tree
from shoal.distributed.layout import Bucket, Piece
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.transport import Arrival, Receive, Send, Transport
from shoal.distributed.tree import Node

_IN_FLIGHT = 2

_Turn = list[Piece | None]
"""By rank, the piece that it adds up next, if its slice has not ended."""
_Inbound = list[tuple[list[Node], Arrival]]


class ReduceScatter:
    """Of one pass. All replicas push the same buckets in the same order."""

    def __init__(
        self,
        reducer: Reducer,
        rank: int,
        names: Sequence[BufferNames],
        transports: tuple[Transport, Transport | None],
        chunk: int,
        scale: float,
    ) -> None:
        """`names` are those of each rank's buffers. `transports` are the near and the far one."""
        self.arrivals = 0
        """Grows while bytes move."""
        self._reducer, self._rank, self._names = reducer, rank, names
        self._near, self._far = transports
        self._chunk, self._scale = chunk, scale
        self._total = reducer.buffers[0].memory
        self._turns: list[_Turn] = []
        self._inbound: deque[tuple[_Turn, _Inbound]] = deque()
        self._gathers: list[Arrival] = []

    def push(self, bucket: Bucket, present: bytes) -> None:
        """Piece by piece, so that one travels while the one before it is added."""
        slices = self._reducer.plan.slices(bucket.spans_of(present), self._chunk)
        for spans in itertools.zip_longest(*slices):
            turn: _Turn = [
                Piece(span[0], span[1], bucket.dtype) if span else None for span in spans
            ]
            self._turns.append(turn)
            transports = filter(None, (self._near, self._far))
            self._inbound.append((turn, [self._scatter(via, turn) for via in transports]))
            if len(self._inbound) == _IN_FLIGHT:
                self._add_up(*self._inbound.popleft())

    def drain(self) -> None:
        """Afterwards this replica holds its own slices of the total, and those of far peers."""
        while self._inbound:
            self._add_up(*self._inbound.popleft())
        for arrival in self._gathers:
            arrival()
            self.arrivals += 1

    def gather_from_neighbours(self) -> None:
        """Once all have drained."""
        for turn in self._turns:
            self._gather(self._near, turn)()

    def _own_parts(self, piece: Piece) -> dict[Node, Tensor]:
        held = zip(self._reducer.nodes, self._reducer.buffers, strict=False)
        return {node: piece.of(buffer.memory) for node, buffer in held}

    def _scatter(self, via: Transport, turn: _Turn) -> tuple[list[Node], Arrival]:
        nodes, sends, receives = [], [], []
        for peer in sorted(via.peers):
            if theirs := turn[peer]:
                sends += [Send(peer, values) for values in self._own_parts(theirs).values()]
            if ours := turn[self._rank]:
                held = self._reducer.plan.nodes[peer]
                nodes += held
                receives += [Receive(peer, n, ours, None) for n in self._names[peer][: len(held)]]
        return nodes, via.swap(sends, receives)

    def _add_up(self, turn: _Turn, inbound: _Inbound) -> None:
        sums: dict[Node, Tensor] = {}
        for nodes, arrival in inbound:
            sums.update(zip(nodes, arrival(), strict=True))
            self.arrivals += 1
        if piece := turn[self._rank]:
            sums.update(self._own_parts(piece))
            # The total overwrites this replica's first partial sum, so it is written last.
            root, total = self._reducer.plan.root, piece.of(self._total)
            if root in sums:
                total.copy_(sums[root])
            else:
                left, right = (tree.fold(half, sums, torch.add) for half in tree.halves(root))
                torch.add(left, right, out=total)
            if self._scale != 1:
                total.mul_(self._scale)
        if self._far:
            self._gathers.append(self._gather(self._far, turn))

    def _gather(self, via: Transport, turn: _Turn) -> Arrival:
        sends, receives = [], []
        for peer in sorted(via.peers):
            if ours := turn[self._rank]:
                sends.append(Send(peer, ours.of(self._total)))
            if theirs := turn[peer]:
                receives.append(Receive(peer, self._names[peer][0], theirs, theirs.of(self._total)))
        return via.swap(sends, receives)
