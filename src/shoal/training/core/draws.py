"""The random draws of a script's own code, from the global generators and from its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from shoal.training.data import seeding
from shoal.training.data.generators import KINDS, Generators
from shoal.training.state import reach
from shoal.training.state.tracked import TrackedState

_DATA = (Dataset, DataLoader)
"""Their generators are keyed as they load."""


class Draws:
    def __init__(self, seed: int, state: TrackedState, variables: Mapping[str, Any]) -> None:
        self._seed = seed
        self._own = Generators()
        others = {name: obj for name, obj in state.objects.items() if name not in state.modules}
        # A tracked object that has a generator saves it in its own way.
        saved = reach.find(others, KINDS, 1).values()
        self._own.search(state.modules, avoiding=_DATA, leaving=saved)
        named = {f"${name}": value for name, value in variables.items()}
        self._own.search(named, reach.NEARBY, avoiding=_DATA, leaving=saved)
        self._initial = self._own.states()
        self._seeded: dict[str, int] = {}

    def begin_step(self, index: int) -> None:
        seeding.reseed(self._seed, "before", index)
        self._own.reseed(self._seed, "before", index)

    def end_pass(self, index: int, number: int) -> None:
        seeding.reseed(self._seed, "after", index, number)

    @contextlib.contextmanager
    def keyed(self, *key: int | str) -> Iterator[None]:
        """For one batch, which any replica may have."""
        with self._own.preserved():
            seeding.reseed(self._seed, *key)
            self._own.reseed(self._seed, *key)
            yield

    def mark(self) -> None:
        self._seeded = self._digests()

    def since_mark(self) -> dict[str, int]:
        """The state of each generator that has been drawn from."""
        return {name: now for name, now in self._digests().items() if now != self._seeded.get(name)}

    def close(self) -> None:
        """The script goes on as one would that has skipped the loop to catch up."""
        self._own.restore(self._initial)
        self._initial = {}

    def _digests(self) -> dict[str, int]:
        own = {path.removeprefix("$"): digest for path, digest in self._own.digests().items()}
        return seeding.digests() | own
