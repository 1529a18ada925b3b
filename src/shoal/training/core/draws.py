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


def generators_among(variables: Mapping[str, Any]) -> dict[str, Any]:
    named = {f"${name}": value for name, value in variables.items()}
    return reach.find(named, KINDS, reach.NEARBY, avoiding=_DATA)


class Draws:
    def __init__(self, seed: int, state: TrackedState, generators: Mapping[str, Any]) -> None:
        """`generators` are those among the script's variables."""
        self._seed = seed
        self._own = Generators()
        others = {name: obj for name, obj in state.objects.items() if name not in state.modules}
        # A tracked object that has a generator saves it in its own way.
        saved = reach.find(others, KINDS, 1).values()
        self._own.search(state.modules, avoiding=_DATA, leaving=saved)
        self._own.add(generators, leaving=saved)
        self._initial = self._own.states()
        self._seeded: dict[str, int] = {}
        self._pass_key: seeding.Key | None = None
        """With which the last pass of this step has left the global generators."""

    def begin_step(self, index: int) -> None:
        seeding.reseed(self._seed, "before", index)
        self._own.reseed(self._seed, "before", index)
        self._pass_key = None

    def end_pass(self, index: int, number: int) -> None:
        self._pass_key = self._seed, "after", index, number
        seeding.reseed(*self._pass_key)

    @contextlib.contextmanager
    def keyed(self, *key: int | str) -> Iterator[None]:
        """For one batch, which any replica may have."""
        with self._own.preserved():
            seeding.reseed(self._seed, *key)
            self._own.reseed(self._seed, *key)
            yield

    def mark(self) -> None:
        """Most steps have no second pass, so what only that would compare is left to it."""
        self._seeded = ({} if self._pass_key else seeding.digests()) | self._own_digests()

    def since_mark(self) -> dict[str, int]:
        """The state of each generator that has been drawn from."""
        if self._pass_key:
            with seeding.preserved():
                seeding.reseed(*self._pass_key)
                self._seeded = seeding.digests() | self._seeded
        digests = seeding.digests() | self._own_digests()
        return {name: now for name, now in digests.items() if now != self._seeded.get(name)}

    def close(self) -> None:
        """The script goes on as one would that has skipped the loop to catch up."""
        self._own.restore(self._initial)
        self._initial = {}

    def _own_digests(self) -> dict[str, int]:
        return {path.removeprefix("$"): digest for path, digest in self._own.digests().items()}
