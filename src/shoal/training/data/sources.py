"""Which samples make up a step's global batch. That depends on the epoch and offset alone."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from shoal.errors import UsageError
from shoal.training.data import batches
from shoal.training.data.permutation import shuffled
from shoal.training.data.streams import StreamReader

_SHUFFLED_AT_ONCE = 8192


@dataclass(frozen=True)
class GlobalBatch:
    """A global batch, not yet loaded."""

    numbers: Sequence[int]
    """Indices into the dataset, or positions in the stream."""
    samples: list[Any] | None
    """A stream's samples, which cannot be fetched later."""
    ends_epoch: bool


class Source(Protocol):
    steps_per_epoch: int | None

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch: ...

    def peek(self, epoch: int, offset: int) -> GlobalBatch | None:
        """A later batch, if it can be had without moving on from the present one."""


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise UsageError(
            "got a DataLoader; pass its dataset instead, since Shoal does the batching and "
            "shuffling (collate_fn and num_workers are arguments of run.steps)"
        )
    if isinstance(dataset, IterableDataset):
        return
    if isinstance(dataset, dict) and 0 not in dataset:
        raise UsageError(f"got a dict; pass one dataset, such as one of its {list(dataset)[:5]}")
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"a {type(dataset).__name__} is not a dataset: it needs __len__ and __getitem__, or "
            "to be an IterableDataset"
        )
    if len(dataset) == 0:
        raise UsageError("the dataset is empty")


def open_source(dataset: Any, seed: int, size: int, *, shuffle: bool, drop_last: bool) -> Source:
    """`size` is that of a global batch."""
    if isinstance(dataset, IterableDataset):
        return _Stream(dataset, seed, size, drop_last)
    return _Indexed(len(dataset), seed if shuffle else None, size, drop_last)


def _too_small(size: int) -> UsageError:
    return UsageError(
        f"the dataset has fewer than global_batch_size={size} samples, so drop_last leaves none"
    )


class _Indexed:
    def __init__(self, length: int, seed: int | None, size: int, drop_last: bool) -> None:
        self._length, self._seed, self._size = length, seed, size
        self._steps = length // size if drop_last else -(-length // size)
        self.steps_per_epoch: int | None = self._steps
        if not self._steps:
            raise _too_small(size)
        self._block_size = size * max(_SHUFFLED_AT_ONCE // size, 1)
        self._block = functools.lru_cache(maxsize=4)(self._make_block)

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch:
        number, start = divmod(offset * self._size, self._block_size)
        indices = self._block(epoch, number)[start : start + self._size]
        return GlobalBatch(indices, None, offset == self._steps - 1)

    peek = batch_at

    def _make_block(self, epoch: int, number: int) -> list[int]:
        start = number * self._block_size
        stop = min(start + self._block_size, self._length)
        if self._seed is None:
            return list(range(start, stop))
        return shuffled(self._length, start, stop, (self._seed, epoch))


class _Stream:
    """Every replica reads the whole stream, one step ahead so as to see its end coming."""

    steps_per_epoch: int | None = None

    def __init__(self, dataset: Any, seed: int, size: int, drop_last: bool) -> None:
        self._dataset, self._seed, self._size, self._drop_last = dataset, seed, size, drop_last
        self._epoch = -1
        self._offset = 0
        self._current: list[Any] = []
        self._next: list[Any] = []
        self._opening: batches.Digest | None = None

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch:
        if epoch != self._epoch or offset < self._offset:
            self._rewind(epoch)
        while self._offset < offset:
            self._offset += 1
            self._current, self._next = self._next, self._read()
        if not self._current:
            raise UsageError(
                f"the stream ended before step {offset} of epoch {epoch}, which the job has "
                "reached; an IterableDataset must yield the same samples on every replica"
            )
        return self._batch(offset, self._current, ends_epoch=not self._next)

    def peek(self, epoch: int, offset: int) -> GlobalBatch | None:
        if (epoch, offset) == (self._epoch, self._offset + 1) and self._next:
            return self._batch(offset, self._next, ends_epoch=False)
        return None

    def _batch(self, offset: int, samples: list[Any], *, ends_epoch: bool) -> GlobalBatch:
        start = offset * self._size
        return GlobalBatch(range(start, start + len(samples)), samples, ends_epoch)

    def _rewind(self, epoch: int) -> None:
        self._epoch, self._offset = epoch, 0
        if epoch and self._opening:
            self._check_repeatable()
        self._reader = self._open(epoch)
        self._current, self._next = self._read(), self._read()
        if not self._current:
            raise _too_small(self._size) if self._drop_last else UsageError("the dataset is empty")
        if epoch == 0:
            self._opening = batches.digest(self._current)

    def _check_repeatable(self) -> None:
        """A newcomer reads only the epoch that the job is in."""
        opening, self._opening = self._opening, None
        if batches.digest(self._open(0).read()) != opening:
            raise UsageError(
                "the stream is not repeatable: its first epoch began otherwise when it was read "
                "again. Let it take the epoch from set_epoch(epoch), and neither count its "
                "epochs nor shuffle its own samples in place"
            )

    def _open(self, epoch: int) -> StreamReader:
        return StreamReader(self._dataset, self._size, (self._seed, "stream", epoch), epoch=epoch)

    def _read(self) -> list[Any]:
        samples = self._reader.read()
        return [] if self._drop_last and len(samples) < self._size else samples
