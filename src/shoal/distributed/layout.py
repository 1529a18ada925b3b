"""Where each parameter's gradient lies in a slab, the flat buffer that replicas exchange."""

import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.common.linux import Segment, SegmentName

_ALIGNMENT = 64  # That of a fresh tensor. Some kernels round differently on other addresses.


class Piece(NamedTuple):
    """A run of bytes that holds values of one type."""

    start: int
    stop: int
    dtype: torch.dtype

    def of(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.stop].view(self.dtype)


class Layout:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self._places: dict[int, Piece] = {}
        self.size = 0
        for index in sorted(range(len(parameters)), key=lambda i: str(parameters[i].dtype)):
            parameter = parameters[index]
            start, self.size = self.size, self.size + _aligned(parameter.nbytes)
            self._places[index] = Piece(start, self.size, parameter.dtype.to_real())
        self.checksum = zlib.crc32(repr(self._places).encode())
        self.slices = functools.lru_cache(maxsize=8)(functools.partial(_slices, self._places))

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


def _slices(places: dict[int, Piece], present: bytes, size: int, chunk: int) -> list[list[Piece]]:
    """Deal the present gradients out evenly to `size` ranks, in pieces of at most `chunk`."""
    runs: list[Piece] = []
    for index, place in places.items():
        if not present[index]:
            continue
        if runs and (runs[-1].stop, runs[-1].dtype) == (place.start, place.dtype):
            runs[-1] = runs[-1]._replace(stop=place.stop)
        else:
            runs.append(place)
    quota = _aligned(-(-sum(run.stop - run.start for run in runs) // size))
    slices: list[list[Piece]] = [[] for _ in range(size)]
    dealt = 0
    for start, stop, dtype in runs:
        while start < stop:
            length = min(stop - start, chunk, quota - dealt % quota)
            slices[dealt // quota].append(Piece(start, start + length, dtype))
            start, dealt = start + length, dealt + length
    return slices


class FlatBuffer:
    """On the CPU a slab is shared memory. Only its owner writes to it."""

    def __init__(self, size: int, device: torch.device) -> None:
        size = max(size, _ALIGNMENT)
        self._segment = Segment(size) if device.type == "cpu" else None
        if self._segment:
            self.memory = torch.frombuffer(self._segment.memory, dtype=torch.uint8)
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


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
