"""The global batches of a dataset that Shoal shuffles itself, and those of one whole stream."""

import functools
from typing import Any

from shoal.errors import UsageError
from shoal.training.data import batches
from shoal.training.data.parts import GlobalBatch, split
from shoal.training.data.permutation import shuffled
from shoal.training.data.stream_reader import StreamReader

_SHUFFLED_AT_ONCE = 8192


class IndexedSource:
    def __init__(
        self, length: int, seed: int | None, batch_size: int, size: int, *, drop_last: bool
    ) -> None:
        """`size` is that of a global batch. With no seed, the order is the dataset's."""
        self._length, self._seed, self._batch_size, self._size = length, seed, batch_size, size
        self._steps = length // size if drop_last else -(-length // size)
        self.steps_per_epoch: int | None = self._steps
        if not self._steps:
            raise _too_small(size)
        self._block_size = size * max(_SHUFFLED_AT_ONCE // size, 1)
        self._block = functools.lru_cache(maxsize=4)(self._make_block)

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch:
        number, start = divmod(offset * self._size, self._block_size)
        indices = self._block(epoch, number)[start : start + self._size]
        return GlobalBatch(split(indices, None, self._batch_size), offset == self._steps - 1)

    peek = batch_at

    def _make_block(self, epoch: int, number: int) -> list[int]:
        start = number * self._block_size
        stop = min(start + self._block_size, self._length)
        if self._seed is None:
            return list(range(start, stop))
        return shuffled(self._length, start, stop, (self._seed, epoch))


class StreamSource:
    """Every replica reads the whole stream, one step ahead so as to see its end coming."""

    steps_per_epoch: int | None = None

    def __init__(self, dataset: Any, seed: int, batch_size: int, size: int, unit: int) -> None:
        """The last global batch is cut down to a multiple of `unit`."""
        self._dataset, self._seed = dataset, seed
        self._batch_size, self._size, self._unit = batch_size, size, unit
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
            self._current, self._next = self._next, self._read(self._reader)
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
        positions = range(offset * self._size, offset * self._size + len(samples))
        return GlobalBatch(split(positions, samples, self._batch_size), ends_epoch)

    def _rewind(self, epoch: int) -> None:
        self._epoch, self._offset = epoch, 0
        if epoch and self._opening:
            self._check_repeatable()
        self._reader: StreamReader = self._open(epoch)
        self._current, self._next = self._read(self._reader), self._read(self._reader)
        if not self._current:
            raise _too_small(self._unit) if self._unit > 1 else UsageError("the dataset is empty")
        if epoch == 0:
            self._opening = batches.digest(self._current)

    def _check_repeatable(self) -> None:
        """A newcomer reads only the epoch that the job is in."""
        opening, self._opening = self._opening, None
        if batches.digest(self._read(self._open(0))) != opening:
            raise UsageError(
                "the stream is not repeatable: its first epoch began otherwise when it was read "
                "again. Let it take the epoch from set_epoch(epoch), and neither count its "
                "epochs nor shuffle its own samples in place"
            )

    def _open(self, epoch: int) -> StreamReader:
        return StreamReader(self._dataset, self._size, (self._seed, "stream", epoch), epoch=epoch)

    def _read(self, reader: StreamReader) -> list[Any]:
        samples = reader.read()
        return samples[: len(samples) // self._unit * self._unit]


def _too_small(size: int) -> UsageError:
    return UsageError(f"the dataset has fewer than {size} samples, so drop_last leaves none")
