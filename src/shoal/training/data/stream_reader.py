"""Reading an IterableDataset so that an epoch's samples do not depend on the epochs read before."""

import itertools
from collections.abc import Iterator
from typing import Any

from shoal.training.data import seeding
from shoal.training.data.generators import Generators, States


class StreamReader:
    """One epoch, in blocks of `size` samples. Block n draws under (*key, n * stride)."""

    def __init__(
        self,
        dataset: Any,
        size: int,
        key: seeding.Key,
        *,
        epoch: int | None,
        stride: int = 1,
        wrapping: Any = None,
    ) -> None:
        """`wrapping` is the user's object, if `dataset` is Shoal's own."""
        self._dataset, self._size, self._epoch = dataset, size, epoch
        self._key, self._stride = key, stride
        self._generators = Generators()
        self._generators.search({"data": dataset if wrapping is None else wrapping})
        self._states: States = {}
        """The dataset's own generators, as the last read left them."""
        self._samples: Iterator[Any] = iter(())
        self._blocks = 0

    def read(self) -> list[Any]:
        """The last block is short, and those after it are empty."""
        advancing, self._blocks = self._generators.advancing, self._blocks + 1
        known, samples = len(advancing), self._read(self._blocks - 1)
        while len(advancing) > known:  # It should have been keyed from the epoch's start.
            known = len(advancing)
            for block in range(self._blocks):
                samples = self._read(block)
        return samples

    def _read(self, block: int) -> list[Any]:
        generators = self._generators
        with generators.preserved():
            if block:
                generators.restore(self._states)
            else:
                seeding.reseed(*self._key)
                generators.reseed(*self._key, only=generators.advancing)
                if self._epoch is not None and hasattr(self._dataset, "set_epoch"):
                    self._dataset.set_epoch(self._epoch)
                self._samples = iter(self._dataset)
            seeding.reseed(*self._key, block * self._stride)
            samples = list(itertools.islice(self._samples, self._size))
            self._states = generators.states()
        return samples
