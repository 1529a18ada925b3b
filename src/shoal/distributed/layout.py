"""Where each parameter's gradient lies in a flat buffer, and which gradients share a bucket."""

import gc
import math
import time
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.common.linux import Segment, SegmentName
from shoal.distributed import spill
from shoal.distributed.allowance import Allowance
from shoal.distributed.plan import ALIGNMENT, Span, aligned

_CPU_BUCKET, _ACCELERATOR_BUCKET = 32 << 20, 512 << 20

_EARLY_BUCKETS, _SMALLEST_EARLY_BUCKET, _LARGEST_EARLY_BUCKET = 32, 1 << 20, 32 << 20
"""The last one cannot be hidden behind the backward pass, and each costs messages."""

_RELEASE_PATIENCE = 30.0
"""Seconds for a broken exchange to let go of its buffers, where there is no room beside them."""


class Piece(NamedTuple):
    """A run of bytes that holds values of one type."""

    start: int
    stop: int
    dtype: torch.dtype

    def of(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.stop].view(self.dtype)


@dataclass
class Bucket:
    """Gradients of one type, which are added up and exchanged together."""

    dtype: torch.dtype
    spans: dict[int, Span] = field(default_factory=dict)
    """By the parameter's index."""
    size: int = 0

    def spans_of(self, present: bytes) -> list[Span]:
        return sorted(span for index, span in self.spans.items() if present[index])


class Layout:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        device: torch.device,
        units: Sequence[int] = (),
        numbers: Sequence[int] = (),
    ) -> None:
        """Parameters that have different numbers among the `units` share no bucket. Their own
        `numbers`, among all of the job's, tell apart layers of one shape in the checksum."""
        self.parameters = parameters
        self.buckets: list[Bucket] = []
        self.size = 0
        self._places: dict[int, Piece] = {}
        self._ordered: tuple[tuple[int, ...], list[Bucket]] = (), []
        limit = _CPU_BUCKET if device.type == "cpu" else _ACCELERATOR_BUCKET
        units, unit = units or [0] * len(parameters), None
        for index in sorted(range(len(units)), key=lambda i: (units[i], str(parameters[i].dtype))):
            dtype, size = parameters[index].dtype.to_real(), aligned(parameters[index].nbytes)
            if (
                units[index] != unit
                or self.buckets[-1].dtype != dtype
                or self.buckets[-1].size >= limit
            ):
                self.buckets.append(Bucket(dtype))
            unit = units[index]
            self.buckets[-1].spans[index] = self.size, self.size + size
            self.buckets[-1].size += size
            self._places[index] = Piece(self.size, self.size + size, dtype)
            self.size += size
        self.bucket_of = {i: n for n, bucket in enumerate(self.buckets) for i in bucket.spans}
        self.checksum = zlib.crc32(repr((self._places, list(numbers))).encode())

    def buckets_in(self, order: tuple[int, ...]) -> list[Bucket]:
        """Smaller buckets of those parameters, which fill up in turn if gradients come so."""
        if order != self._ordered[0]:
            limit = max(self.size // _EARLY_BUCKETS, _SMALLEST_EARLY_BUCKET)
            filling: dict[torch.dtype, Bucket] = {}
            buckets = []
            for index in order:
                start, stop, dtype = self._places[index]
                bucket = filling.setdefault(dtype, Bucket(dtype))
                bucket.spans[index] = start, stop
                bucket.size += stop - start
                if bucket.size >= min(limit, _LARGEST_EARLY_BUCKET):
                    buckets.append(filling.pop(dtype))
            self._ordered = order, [*buckets, *filling.values()]
        return self._ordered[1]

    def views(self, memory: Tensor) -> list[Tensor]:
        """A gradient for each parameter, with the parameter's own memory format."""
        return [
            memory[self._places[index].start : self._places[index].stop]
            .view(parameter.dtype)
            .as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            .detach()
            for index, parameter in enumerate(self.parameters)
        ]

    def place(self, index: int) -> Piece:
        return self._places[index]


class FlatBuffer:
    """Room for one whole gradient. On the CPU it is shared memory, which only its owner writes."""

    def __init__(self, size: int, device: torch.device, *, is_spilled: bool = False) -> None:
        """One that `is_spilled` serves that device from host memory."""
        size = max(size, ALIGNMENT)
        self.device, self.is_spilled = device, is_spilled
        self._segment = Segment(size) if device.type == "cpu" else None
        if self._segment:
            self.memory = torch.frombuffer(self._segment.memory, dtype=torch.uint8)
        elif is_spilled:
            self.memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            self.memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self._views = weakref.WeakKeyDictionary[Layout, list[Tensor]]()

    @property
    def name(self) -> SegmentName | None:
        return self._segment.name if self._segment else None

    def views(self, layout: Layout) -> list[Tensor]:
        if layout not in self._views:
            self._views[layout] = layout.views(self.memory)
        return self._views[layout]

    def read(self, piece: Piece) -> Tensor:
        """On the device."""
        values = piece.of(self.memory)
        return spill.to_device(values, self.device) if self.is_spilled else values


class BufferPool:
    """Flat buffers are kept from step to step, and from group to group."""

    def __init__(self, device: torch.device, allowance: Allowance | None = None) -> None:
        self.device, self.allowance = device, allowance or Allowance(device)
        self._size = ALIGNMENT
        self._buffers: list[FlatBuffer] = []
        self._spilled: list[FlatBuffer] = []
        self._abandoned = weakref.WeakSet[torch.UntypedStorage]()
        self._lent = weakref.WeakSet[torch.UntypedStorage]()
        self.lends_copies = False
        """The script has been seen to keep a gradient beyond its step."""

    def fit(self, layout: Layout) -> int:
        """Returns the size of a buffer, which is that of the largest layout so far."""
        if self._size < layout.size:
            self._size, self._buffers, self._spilled = layout.size, [], []
        return self._size

    def room(self, wanted: int, layout: Layout) -> int:
        """For how many of the wanted partial sums the device has room now. It has for one."""
        size, began_at = self.fit(layout), time.monotonic()
        while True:
            lingering = len(self._abandoned)
            room = self.allowance.room(wanted + lingering, size) - lingering
            waited = time.monotonic() - began_at
            if room > 0 or self.allowance.limit == math.inf:
                return max(room, 1)
            if waited >= _RELEASE_PATIENCE:  # The script holds them, so no step waits again.
                self._abandoned.clear()
            elif waited > 1:
                gc.collect()
            time.sleep(min(0.001 + waited / 4, 1))

    def take(self, count: int, layout: Layout, spilled: int = 0) -> list[FlatBuffer]:
        """The first `spilled` of them are in host memory. Any others are freed."""
        size = self.fit(layout)
        for kept, wanted in ((self._spilled, spilled), (self._buffers, count - spilled)):
            del kept[wanted:]
            while len(kept) < wanted:
                kept.append(FlatBuffer(size, self.device, is_spilled=kept is self._spilled))
        return self._spilled + self._buffers

    def lend(self, totals: dict[int, Tensor]) -> dict[int, Tensor]:
        """Views of one buffer, as tensors that the script may rebind or keep."""
        if self.lends_copies or not totals:
            return {index: total.clone() for index, total in totals.items()}
        # A slice is the same memory under another storage, which lives while any view of it does.
        storage = next(iter(totals.values())).untyped_storage()[:]
        self._lent.add(storage)
        return {
            index: total.new_empty(0).set_(
                storage, total.storage_offset(), total.shape, total.stride()
            )
            for index, total in totals.items()
        }

    def reclaim(self) -> None:
        """Before a pass writes. A gradient that the script has kept must not change under it."""
        if self._lent:
            self._lent.clear()
            self.lends_copies = True
            self.abandon()

    def abandon(self) -> None:
        """After a broken exchange, a peer that wakes may still read from them or send to them."""
        self._abandoned.update(buffer.memory.untyped_storage() for buffer in self._buffers)
        self._buffers, self._spilled = [], []
