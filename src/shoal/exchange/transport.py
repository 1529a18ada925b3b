"""How bytes get from one replica's slabs to another's."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from shoal.exchange.layout import Piece
from shoal.linux import SegmentName


class Give(NamedTuple):
    peer: int
    values: Tensor


class Take(NamedTuple):
    peer: int
    slab: SegmentName | None
    piece: Piece
    into: Tensor | None
    """Where the values must end up. None leaves that to the transport."""


Arrival = Callable[[], list[Tensor]]
"""Waits for a swap, and returns the values of each take, to be read and not written."""


class Transport(Protocol):
    peers: frozenset[int]
    """The ranks that it reaches."""

    def swap(self, gives: list[Give], takes: list[Take]) -> Arrival:
        """Peers call this in step: their takes and gives mirror these, in the same order."""

    def close(self) -> None:
        """Never blocks, even in the middle of a swap with a frozen peer."""
