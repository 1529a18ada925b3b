"""Finishing the sum: each replica adds up one slice of all partial sums, and all gather the slices.

That moves about the bytes of a ring all-reduce, but the order of additions is the tree's, not the
ring's.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.distributed import tree
from shoal.distributed.layout import Bucket, Piece
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.routes import Routes, Wave
from shoal.distributed.transport import Arrival, Receive, Send, Transport
from shoal.distributed.tree import Node

_IN_FLIGHT = 2
_TOTALS = 1
"""Their channel."""

_Sums = dict[Node, Tensor]


@dataclass
class Turn:
    """One piece of each slice that has not ended."""

    pieces: dict[int, Piece]
    """By owner."""
    inbound: list[tuple[list[Node], Arrival]] = field(default_factory=list)
    """Other hosts' parts of this replica's piece."""


class ReduceScatter:
    """Of one pass. All replicas make the same calls in the same order, since a transport matches
    messages by their order. Only over a transport with channels may some `add_up` sooner."""

    def __init__(
        self,
        reducer: Reducer,
        rank: int,
        routes: Routes,
        transports: tuple[Transport, Transport | None],
        names: Sequence[BufferNames] = (),
        scale: float = 1,
    ) -> None:
        """`transports` are the one within a host and the one between hosts. `names` are those of
        each rank's buffers, for shared memory that has no other way to learn them."""
        self.arrivals = 0
        """Grows while bytes move."""
        self._reducer, self._rank, self._routes, self._names = reducer, rank, routes, names
        self._near, self._far = transports
        self._scale = scale
        self._host = routes.host_of[rank]
        self._neighbours = [peer for peer in routes.hosts[self._host] if peer != rank]
        self._other_hosts = [host for host in range(len(routes.hosts)) if host != self._host]
        self._held = dict(zip(reducer.nodes, reducer.buffers, strict=False))
        self._total = reducer.buffers[-1]
        self._to_add: deque[Iterator[None]] = deque()
        self._to_spread: deque[Iterator[None]] = deque()

    def turns(self, bucket: Bucket, present: bytes, chunk: int) -> list[Turn]:
        slices = self._routes.plan.slices(bucket.spans_of(present), chunk)
        return [
            Turn({r: Piece(span[0], span[1], bucket.dtype) for r, span in enumerate(spans) if span})
            for spans in itertools.zip_longest(*slices)
        ]

    def send_ahead(self, wave: Wave, turn: Turn) -> None:
        """Before that turn is pushed."""
        own, host_of = wave.get(self._rank), self._routes.host_of
        sends = [
            Send(owner, piece.of(self._held[own].memory))
            for owner, piece in turn.pieces.items()
            if own and host_of[owner] != self._host
        ]
        senders = [(peer, node) for peer, node in wave.items() if host_of[peer] != self._host]
        self._swap_parts(turn, sends, senders)

    def push(self, turn: Turn) -> None:
        """One turn travels while the one before it is added."""
        stages = self._stages(turn)
        next(stages)
        self._to_add.append(stages)
        self.add_up(leaving=_IN_FLIGHT - 1)
        if self._far:  # Only here, since neighbours wait for each other in it.
            self.spread(leaving=_IN_FLIGHT)

    def add_up(self, leaving: int = 0) -> None:
        """Afterwards this replica holds its own slices of the total, and they are on their way."""
        while len(self._to_add) > leaving:
            next(self._to_add[0])
            self._to_spread.append(self._to_add.popleft())

    def spread(self, leaving: int = 0) -> None:
        """Afterwards it holds all slices. With shared memory alone, all must have added up."""
        while len(self._to_spread) > leaving:
            next(self._to_spread.popleft(), None)

    def _stages(self, turn: Turn) -> Iterator[None]:
        """It pauses wherever it has begun a swap with other hosts."""
        carriers = {owner: self._routes.carrier(self._host, owner) for owner in turn.pieces}
        carried = self._collect(turn, carriers)
        self._scatter(turn, carried)
        own = carried.get(self._rank)
        del carried
        yield
        self._add(turn, own or {})
        del own
        gathered = self._gather(turn, carriers)
        yield
        self._await(gathered)
        self._share(turn, carriers)

    def _collect(self, turn: Turn, carriers: dict[int, int]) -> dict[int, _Sums]:
        """By owner, this host's parts of each piece that this replica carries."""
        carried: dict[int, _Sums] = {}
        sends, receives, places = [], [], []
        for owner, piece in turn.pieces.items():
            parts = {node: piece.of(buffer.memory) for node, buffer in self._held.items()}
            if carriers[owner] != self._rank:
                sends += [Send(carriers[owner], parts[n], b.name) for n, b in self._held.items()]
                continue
            carried[owner] = parts
            for peer in self._neighbours:
                for number, node in enumerate(self._routes.plan.nodes[peer]):
                    name = self._names[peer][number] if self._names else None
                    receives.append(Receive(peer, name, piece, None))
                    places.append((parts, node))
        arrived = self._await(self._near.swap(sends, receives))
        for (parts, node), values in zip(places, arrived, strict=True):
            parts[node] = values
        return carried

    def _scatter(self, turn: Turn, carried: dict[int, _Sums]) -> None:
        routes = self._routes
        sends = [
            Send(owner, tree.fold(node, parts, torch.add))
            for owner, parts in carried.items()
            if owner != self._rank
            for node in routes.sums[self._host]
        ]
        senders = [
            (routes.carrier(host, self._rank), node)
            for host in self._other_hosts
            for node in routes.sums[host]
        ]
        self._swap_parts(turn, sends, senders)

    def _swap_parts(self, turn: Turn, sends: list[Send], senders: list[tuple[int, Node]]) -> None:
        if self._far:
            ours = turn.pieces.get(self._rank)
            receives = [Receive(peer, None, ours, None) for peer, _ in senders] if ours else []
            nodes = [node for _, node in senders] if ours else []
            turn.inbound.append((nodes, self._far.swap(sends, receives)))

    def _add(self, turn: Turn, sums: _Sums) -> None:
        while turn.inbound:
            nodes, arrival = turn.inbound.pop(0)
            sums.update(zip(nodes, self._await(arrival), strict=True))
        if piece := turn.pieces.get(self._rank):
            # The total overwrites this replica's last partial sum, so it is written last.
            root, total = self._routes.plan.root, piece.of(self._total.memory)
            if root in sums:
                total.copy_(sums[root])
            else:
                left, right = (tree.fold(half, sums, torch.add) for half in tree.halves(root))
                torch.add(left, right, out=total)
            if self._scale != 1:
                total.mul_(self._scale)

    def _gather(self, turn: Turn, carriers: dict[int, int]) -> Arrival:
        if not self._far:
            return list
        sends, receives = [], []
        for owner, piece in turn.pieces.items():
            if owner == self._rank:
                peers = (self._routes.carrier(host, owner) for host in self._other_hosts)
                sends += [Send(peer, piece.of(self._total.memory)) for peer in peers]
            elif carriers[owner] == self._rank:
                receives.append(Receive(owner, None, piece, piece.of(self._total.memory)))
        return self._far.swap(sends, receives, _TOTALS)

    def _share(self, turn: Turn, carriers: dict[int, int]) -> None:
        """Each carrier hands its totals to its neighbours."""
        sends, receives = [], []
        for owner, piece in turn.pieces.items() if self._neighbours else ():
            carrier, total = carriers[owner], piece.of(self._total.memory)
            if carrier == self._rank:
                sends += [Send(peer, total, self._total.name) for peer in self._neighbours]
            else:
                name = self._names[carrier][-1] if self._names else None
                receives.append(Receive(carrier, name, piece, total))
        self._await(self._near.swap(sends, receives))

    def _await(self, arrival: Arrival) -> list[Tensor]:
        values = arrival()
        self.arrivals += 1
        return values
