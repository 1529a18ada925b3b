"""Sending a large state so that the pause is as long for many newcomers as for one.

The *donors*, which are holders of the state, send the first newcomer a stripe each in turn. Every
newcomer passes each stripe on to the next as it arrives. Only the leader's values count: it takes
checksums of what the other donors should have sent, and sends again whatever differs.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash
from msgspec import Struct

from shoal.common.control.connection import Connection, Wait
from shoal.common.control.messages import Assignment
from shoal.common.network import Address
from shoal.distributed.group import PeerListener
from shoal.distributed.transport import reaching_a_peer

WORTH_RELAYING = 8 << 20
"""Fewer bytes than this are sent in less time than more connections take."""

_STRIPE = 256 << 10
"""Well below what a socket buffers, so that all donors send while one is read."""
_MESSAGE_LIMIT = 1 << 30

Blocks = Callable[[int], memoryview]
"""The bytes of a tensor, by its number."""
_Checksums = dict[tuple[int, int], int]
"""By a donor's place and a tensor's number."""


class TensorEntry(Struct, array_like=True):
    """A tensor that is sent."""

    number: int
    size: int
    is_the_leaders: bool
    """The other holders need not have the same."""


class Route(Struct):
    donors: list[int] = []
    """Ranks, from the leader's."""
    newcomers: dict[int, Address] = {}
    """By rank, where each listens."""


class _Stripe(NamedTuple):
    donor: int
    start: int
    stop: int


class Relay:
    def __init__(
        self,
        listener: PeerListener,
        generation: int,
        route: Route,
        entries: list[TensorEntry],
        wait: Wait,
    ) -> None:
        self._listener, self._generation, self._wait = listener, generation, wait
        self._route, self._entries = route, entries
        self._addresses = [route.newcomers[rank] for rank in sorted(route.newcomers)]

    def donate(self, rank: int, read: Blocks) -> None:
        place = self._route.donors.index(rank)
        with self._connected(place + 1, 0) as (first,):
            checksums: dict[tuple[int, int], xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
            for number, stripes in self._assign_stripes(self._entries):
                if not (stripes := [s for s in stripes if place in (0, s.donor)]):
                    continue
                block = read(number)
                for donor, start, stop in stripes:
                    if donor == place:
                        _write(first, block[start:stop])
                    if donor:
                        checksums[donor, number].update(block[start:stop])
            with reaching_a_peer():
                first.send({key: checksum.intdigest() for key, checksum in checksums.items()})
                again = first.receive(list[TensorEntry], _MESSAGE_LIMIT) if place == 0 else []
            for tensor in again:
                _write(first, read(tensor.number))

    def receive(self, rank: int, room: Blocks) -> None:
        place = sorted(self._route.newcomers).index(rank)
        with self._connected(1, place + 1) as onward, self._connected(0, place) as sources:
            self._take(self._entries, sources, onward, room)
            with reaching_a_peer():
                again = sources[0].receive(list[TensorEntry], _MESSAGE_LIMIT) if place else []
                if place == 0:
                    again = self._find_unlike(sources)
                    sources[0].send(again)
                for link in onward:
                    link.send(again)
            self._take(again, sources, onward, room)

    def _take(
        self,
        entries: list[TensorEntry],
        sources: list[Connection],
        onward: list[Connection],
        room: Blocks,
    ) -> None:
        for number, stripes in self._assign_stripes(entries):
            block = room(number)
            for donor, start, stop in stripes:
                _read(sources[donor % len(sources)], block[start:stop])
                for link in onward:
                    _write(link, block[start:stop])

    def _find_unlike(self, donors: list[Connection]) -> list[TensorEntry]:
        expected, *others = (link.receive(_Checksums, _MESSAGE_LIMIT) for link in donors)
        unlike = {key[1] for sent in others for key in sent if sent[key] != expected[key]}
        return [TensorEntry(c.number, c.size, True) for c in self._entries if c.number in unlike]

    def _assign_stripes(self, entries: list[TensorEntry]) -> Iterator[tuple[int, list[_Stripe]]]:
        """Each stripe is from the donor that has sent least."""
        sent = [0] * len(self._route.donors)
        for tensor in entries:
            stripes = []
            for start in range(0, tensor.size, _STRIPE):
                donor = 0 if tensor.is_the_leaders else sent.index(min(sent))
                stripes.append(_Stripe(donor, start, min(start + _STRIPE, tensor.size)))
                sent[donor] += stripes[-1].stop - start
            yield tensor.number, stripes

    @contextlib.contextmanager
    def _connected(self, source: int, place: int) -> Iterator[list[Connection]]:
        """The newcomer in that place gathers its sources as a leader does its ranks, from 1. With
        `source` 0, this is that newcomer."""
        links = []
        if place < len(self._addresses):
            size = 1 + (1 if place else len(self._route.donors))
            meeting = Assignment(self._generation, source, size, self._addresses[place])
            links = self._listener.connect(meeting, self._wait)
        try:
            for link in links:
                link.wait = self._wait
            yield links
        finally:
            for link in links:
                link.close()


@reaching_a_peer()
def _write(link: Connection, stripe: memoryview) -> None:
    link.write(stripe)


@reaching_a_peer()
def _read(link: Connection, stripe: memoryview) -> None:
    link.read_into(stripe)
