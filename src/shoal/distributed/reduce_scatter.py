"""Finishing the sum: each replica adds up one slice of all partial sums, and all gather the slices.

That moves about the bytes of a ring all-reduce, but the order of additions is the tree's, not the
ring's.
"""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shoal.distributed import spill, tree
from shoal.distributed.allowance import EXCHANGE_BYTES
from shoal.distributed.layout import Bucket, Piece
from shoal.distributed.plan import ALIGNMENT, Span, aligned, runs
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.routes import Link, Routes, SendSet, Slice, Stage
from shoal.distributed.transport import Arrival, Receive, Send, Transport
from shoal.distributed.tree import Node

_IN_FLIGHT = 2
_COPIES = 4
"""Of a part that has arrived: itself, joined with its neighbours, a term in a fold, and its sum."""
_TOTALS = 1
"""The channel on which the totals travel."""

_Strips = list[tuple[Piece, Tensor]]
"""A node's values in adjacent pieces."""
_Sums = dict[Node, Callable[[Piece], Tensor]]
_Inbound = tuple[list[tuple[Node, Piece]], Arrival]


class Chunk:
    """A part of a bucket that goes through the stages together."""

    def __init__(self, spans: list[Span], dtype: torch.dtype, whole: int) -> None:
        self._spans, self._dtype, self._whole = spans, dtype, whole
        self._units = sum(stop - start for start, stop in spans) // ALIGNMENT
        self.sent_ahead: list[_Inbound] = []

    def pieces(self, part: Slice) -> list[Piece]:
        start, stop = (self._units * end // self._whole * ALIGNMENT for end in part)
        return [Piece(*span, self._dtype) for span in _cut(self._spans, start, stop)]


def make_chunks(routes: Routes, bucket: Bucket, present: bytes, chunk_bytes: int) -> list[Chunk]:
    """Of at most `chunk_bytes` bytes for each replica."""
    spans = runs(bucket.spans_of(present))
    size = sum(stop - start for start, stop in spans)
    room = EXCHANGE_BYTES / (_IN_FLIGHT * _COPIES * routes.load)
    count = math.ceil(size / min(chunk_bytes * len(routes.plan.shares), room))
    length = aligned(-(-size // count)) if count else 1
    return [
        Chunk(_cut(spans, start, start + length), bucket.dtype, routes.whole)
        for start in range(0, size, length)
    ]


class ReduceScatter:
    """Of one pass. All replicas make the same calls in the same order, since a transport matches
    messages by their order. Only where `may_add_sooner` may some `add_up` sooner."""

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
        self._rank, self._routes, self._names, self._scale = rank, routes, names, scale
        self._near, self._far = transports
        self._held = dict(zip(reducer.nodes, reducer.buffers, strict=False))
        self._total = reducer.buffers[-1]
        inbound = sum(peer != rank for send_set in routes.send_sets for peer in send_set)
        self._has_room = not inbound or reducer.has_room_for(
            math.ceil(inbound / len(routes.first_team))
        )
        """For what others send ahead."""
        self._to_add: deque[Iterator[None]] = deque()
        self._to_spread: deque[Iterator[None]] = deque()

    @property
    def may_add_sooner(self) -> bool:
        """With a second stage between hosts, `add_up` waits for peers to have called it too."""
        return bool(self._far and self._far.has_channels) and self._routes.stages_between_hosts == 1

    def send_ahead(self, send_set: SendSet, chunk: Chunk) -> None:
        """Before that chunk is pushed."""
        assert self._far is not None
        team, own = self._routes.first_team, send_set.get(self._rank)
        outward = [Link(peer, part, [own]) for peer, part in team.items() if own]
        inward = [Link(peer, team[self._rank], [node]) for peer, node in send_set.items()]
        places, arrival = self._swap_parts(self._far, chunk, outward, inward, self._own_sums())
        if not self._has_room or (own and self._held[own].is_spilled):
            spilled, device = list(map(spill.to_host, self._await(arrival))), self._total.device
            chunk.sent_ahead.append((places, lambda: [spill.to_device(t, device) for t in spilled]))
        else:
            chunk.sent_ahead.append((places, arrival))

    def push(self, chunk: Chunk) -> None:
        """One chunk travels while the one before it is added."""
        stages = self._stages(chunk)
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

    def finish(self) -> None:
        """Over a transport between hosts. Afterwards every message has arrived."""
        assert self._far is not None
        self.add_up()
        self.spread()
        self._far.drain(self._count_arrival)

    def close(self) -> None:
        """Drops the chunks that are unfinished, each of which keeps all the buffers alive."""
        self._to_add.clear()
        self._to_spread.clear()

    def _stages(self, chunk: Chunk) -> Iterator[None]:
        """It pauses once it has begun to send its parts to other hosts, and once for its totals."""
        yield from self._reduce(chunk)
        last, *others = reversed(self._routes.stages)
        arrival = self._gather(chunk, last)
        yield
        self._await(arrival)
        for stage in others:
            self._await(self._gather(chunk, stage))

    def _reduce(self, chunk: Chunk) -> Iterator[None]:
        stages, own = self._routes.stages, self._own_sums()
        pause = next((stage for stage in stages if not stage.is_within_a_host), stages[0])
        sums = own
        for stage in stages:
            links = stage.outward, stage.inward
            inbound = [self._swap_parts(self._transport(stage), chunk, *links, sums)]
            strips: dict[Node, _Strips] = defaultdict(list)
            kept = [(link, sums) for link in stage.inward if link.peer == self._rank]
            if stage is pause:
                yield
                inbound, chunk.sent_ahead = inbound + chunk.sent_ahead, []
                ahead = [
                    send_set[self._rank]
                    for send_set in self._routes.send_sets
                    if self._rank in send_set
                ]
                kept.append((Link(self._rank, stage.slice, ahead), own))
            for link, source in kept:
                for node in link.nodes:
                    strips[node] += [(p, source[node](p)) for p in chunk.pieces(link.slice)]
            for places, arrival in inbound:
                for (node, piece), values in zip(places, self._await(arrival), strict=True):
                    strips[node].append((piece, values))
            sums = self._add(chunk, stage, strips)

    def _swap_parts(
        self,
        transport: Transport,
        chunk: Chunk,
        outward: list[Link],
        inward: list[Link],
        sums: _Sums,
    ) -> _Inbound:
        sends = [
            Send(peer, sums[node](piece), self._held[node].name if node in self._held else None)
            for peer, part, nodes in outward
            if peer != self._rank
            for piece in chunk.pieces(part)
            for node in nodes
        ]
        receives, places = [], []
        for peer, part, nodes in inward:
            for piece in chunk.pieces(part) if peer != self._rank else ():
                for number, node in enumerate(nodes):
                    name = self._names[peer][number] if self._names else None
                    receives.append(Receive(peer, name, piece, None))
                    places.append((node, piece))
        return places, transport.swap(sends, receives)

    def _add(self, chunk: Chunk, stage: Stage, strips: dict[Node, _Strips]) -> _Sums:
        root, folded = self._routes.plan.root, {node: _Strips() for node in stage.sums}
        for piece in chunk.pieces(stage.slice):
            parts = {node: _read(of_one, piece) for node, of_one in strips.items()}
            if stage is not self._routes.stages[-1]:
                for node, of_one in folded.items():
                    of_one.append((piece, tree.fold(node, parts, torch.add)))
                continue
            # The total overwrites this replica's last partial sum, so it is written last.
            total = piece.of(self._total.memory)
            if root in parts:
                total.copy_(parts[root])
            else:
                left, right = (tree.fold(half, parts, torch.add) for half in tree.halves(root))
                torch.add(left, right, out=total)
            if self._scale != 1:
                total.mul_(self._scale)
        return {node: functools.partial(_read, of_one) for node, of_one in folded.items()}

    def _gather(self, chunk: Chunk, stage: Stage) -> Arrival:
        total, names = self._total, self._names
        sends = [
            Send(peer, piece.of(total.memory), total.name)
            for peer, part, _ in stage.inward
            if peer != self._rank
            for piece in chunk.pieces(part)
        ]
        receives = [
            Receive(peer, names[peer][-1] if names else None, piece, piece.of(total.memory))
            for peer, part, _ in stage.outward
            if peer != self._rank
            for piece in chunk.pieces(part)
        ]
        return self._transport(stage).swap(
            sends, receives, 0 if stage.is_within_a_host else _TOTALS
        )

    def _own_sums(self) -> _Sums:
        return {node: buffer.read for node, buffer in self._held.items()}

    def _transport(self, stage: Stage) -> Transport:
        return self._near if stage.is_within_a_host or not self._far else self._far

    def _await(self, arrival: Arrival) -> list[Tensor]:
        values = arrival()
        self._count_arrival()
        return values

    def _count_arrival(self) -> None:
        self.arrivals += 1


def _cut(spans: list[Span], start: int, stop: int) -> list[Span]:
    """Those bytes of the spans, as if they lay end to end."""
    found = []
    for first, last in spans:
        if max(start, 0) < min(stop, last - first):
            found.append((first + max(start, 0), min(first + stop, last)))
        start, stop = start - (last - first), stop - (last - first)
    return found


def _read(strips: _Strips, piece: Piece) -> Tensor:
    found = []
    for (start, stop, dtype), values in strips:
        if (start, stop) == piece[:2]:
            return values
        if (first := max(start, piece.start)) < (last := min(stop, piece.stop)):
            width = dtype.itemsize
            found.append((first, values[(first - start) // width : (last - start) // width]))
    found.sort(key=lambda part: part[0])
    return torch.cat([values for _, values in found]) if len(found) > 1 else found[0][1]
