"""How bytes get from one replica's flat buffers to another's."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shoal.common.linux import SegmentName
from shoal.distributed.layout import Piece

_OWN_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


class StandstillError(ConnectionError):
    """Nothing has moved for too long."""


class SetupError(ConnectionError):
    """All replicas are there, and one cannot connect. Each of them raises it."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(f"rank {rank} {cause}")
        self.rank = rank


@contextlib.contextmanager
def reaching_a_peer(failure: type[Exception] = OSError) -> Iterator[None]:
    """Only a ConnectionError means that a peer is lost, and only a transport raises one."""
    try:
        yield
    except failure as error:
        is_own = (
            isinstance(error, torch.OutOfMemoryError)
            or getattr(error, "errno", 0) in _OWN_SHORTAGES
        )
        if is_own or isinstance(error, ConnectionError):
            raise
        raise ConnectionError(str(error).partition("\n")[0]) from error


class Send(NamedTuple):
    peer: int
    values: Tensor
    buffer: SegmentName | None = None
    """The shared memory in which they lie."""


class Receive(NamedTuple):
    peer: int
    buffer: SegmentName | None
    piece: Piece
    into: Tensor | None
    """Where the values must end up. None leaves that to the transport."""


Arrival = Callable[[], list[Tensor]]
"""Waits for a swap, and returns the values of each receive, to be read and not written."""


class Transport(Protocol):
    name: str
    peers: frozenset[int]
    """The ranks that it reaches."""
    has_channels: bool
    """Whether only swaps on the same channel need keep their order."""

    def swap(self, sends: list[Send], receives: list[Receive], channel: int = 0) -> Arrival:
        """Peers call this in step: their receives and sends mirror these, in the same order."""

    def drain(self, on_progress: Callable[[], object]) -> None:
        """Where an arrival only makes a device's stream wait, this waits for all of them."""

    def close(self) -> None:
        """Never blocks, even in the middle of a swap with a frozen peer."""
