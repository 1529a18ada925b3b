"""The part of a pass's exchange that runs in the background, while the replicas still compute."""

import contextlib
from collections.abc import Sequence
from queue import SimpleQueue

import torch

from shoal.common.control.connection import Wait
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.layout import Bucket, Piece
from shoal.distributed.plan import aligned
from shoal.distributed.reduce_scatter import Chunk, ReduceScatter, make_chunks
from shoal.distributed.routes import Routes
from shoal.distributed.transport import Receive, Send, Transport

_CHUNKS_PER_BUCKET = 3


class EarlyExchange:
    """It goes through the send sets and then the buckets, in an order that all replicas share.
    Before each to which this replica contributes, it waits for a call of `release`.

    Nothing is raised until `finish`, so a failure reaches the replica inside its round.
    """

    def __init__(
        self,
        exchange: ReduceScatter,
        far: Transport,
        place: tuple[torch.device, torch.Stream | None],
        schedule: tuple[Routes, Sequence[Bucket], bytes, int],
        rank: int,
        purpose: int,
    ) -> None:
        """`schedule` has the routes, the buckets, their parameters and the size of a piece."""
        self._exchange, self._far, self._rank = exchange, far, rank
        self._device, stream = place
        self._routes, self._buckets, self._present, self._chunk_bytes = schedule
        self._send_sets, self._size = self._routes.send_sets, len(self._routes.plan.shares)
        self.nodes = {send_set[rank] for send_set in self._send_sets if rank in send_set}
        """Those of this replica that are sent as soon as they are whole."""
        self._released: SimpleQueue[list[torch.Event] | None] = SimpleQueue()
        self._work = AbortableWork(lambda: self._run(purpose, stream), self._device)

    def release(self, written: list[torch.Event]) -> None:
        """The next node or bucket is in its buffer, once a device has passed those events."""
        self._released.put(written)

    def finish(self, wait: Wait) -> None:
        self._work.result(wait, lambda: self._exchange.arrivals)

    def cancel(self) -> None:
        """Never blocks. The transport is of no use afterwards."""
        self._released.put(None)

    def _run(self, purpose: int, stream: torch.Stream | None) -> None:
        with stream or contextlib.nullcontext(), contextlib.closing(self._exchange):
            self._greet(purpose)
            exchange = self._exchange
            buckets = [
                make_chunks(self._routes, b, self._present, self._chunk_bytes_in(b))
                for b in self._buckets
            ]
            for send_set in self._send_sets:
                if self._rank in send_set:
                    self._await_release()
                for chunk in (chunk for chunks in buckets for chunk in chunks):
                    exchange.send_ahead(send_set, chunk)
            for chunks in buckets:
                self._push(chunks)
            exchange.finish()
        if stream:
            stream.synchronize()

    def _chunk_bytes_in(self, bucket: Bucket) -> int:
        """With several peers, further chunks keep the link busy while one awaits the slowest."""
        if self._size <= 2 or not self._far.has_channels:
            return self._chunk_bytes
        part = aligned(-(-bucket.size // (_CHUNKS_PER_BUCKET * self._size)) or 1)
        return min(self._chunk_bytes, part)

    def _greet(self, purpose: int) -> None:
        """Replicas whose scripts have gone apart must not send each other pieces of unlike sizes,
        which gloo answers by ending the process. Their round will say what is wrong."""
        peers, own = sorted(self._far.peers), torch.tensor([purpose], device=self._device)
        piece = Piece(0, own.nbytes, own.dtype)
        sends, receives = (
            [Send(p, own) for p in peers],
            [Receive(p, None, piece, None) for p in peers],
        )
        theirs = self._far.swap(sends, receives)()
        self._far.drain(on_progress=lambda: None)
        if not (torch.cat(theirs) == own).all():
            raise ConnectionAbortedError("the replicas are not in the same pass")

    def _push(self, chunks: list[Chunk]) -> None:
        self._await_release()
        for chunk in chunks:
            self._exchange.push(chunk)
        # If the link is behind, the next bucket keeps it busy while this one is added.
        if self._released.empty() or not self._exchange.may_add_sooner:
            self._exchange.add_up()

    def _await_release(self) -> None:
        if (written := self._released.get()) is None:
            raise ConnectionAbortedError("the pass was given up")
        for event in written:
            event.wait()  # The current stream does, and not this thread.
