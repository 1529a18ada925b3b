"""Batches that are not yet loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Part:
    """A micro-batch."""

    keys: Sequence[Any]
    """Indices into the dataset, or positions in a stream."""
    samples: list[Any] | None = None
    """A stream's samples, which cannot be fetched later."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def numbers(self) -> Sequence[int]:
        """What names its samples to a user. A sampler's keys may be of any type."""
        return self.keys if set(map(type, self.keys)) <= {int} else range(len(self))


@dataclass(frozen=True)
class GlobalBatch:
    parts: list[Part]
    ends_epoch: bool
    order_before: str = ""
    order: str = ""
    """A digest of a sampler's order in this epoch, without this batch and with it."""


class Source(Protocol):
    """Which samples make up a step's global batch. That depends on the epoch and offset alone."""

    steps_per_epoch: int | None

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch: ...

    def peek(self, epoch: int, offset: int) -> GlobalBatch | None:
        """A later batch, if it can be had without moving on from the present one."""


def split(keys: Sequence[int], samples: list[Any] | None, size: int) -> list[Part]:
    pieces = (slice(start, start + size) for start in range(0, len(keys), size))
    return [Part(keys[piece], samples and samples[piece]) for piece in pieces]
