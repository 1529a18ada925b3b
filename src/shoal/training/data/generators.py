"""Generator objects of a script's own, keyed like the global ones.

Left alone, one would draw by how many micro-batches its process happens to have had.
"""

import contextlib
import pickle
import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shoal.training.data import seeding
from shoal.training.state import reach

KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH = 16

States = dict[str, Any]


class Generators:
    def __init__(self) -> None:
        self._found: dict[str, Any] = {}
        """By path."""
        self._keys: dict[str, str] = {}
        self.advancing: set[str] = set()
        """Those that `preserved` has seen advance. One that is only copied keeps its seed."""

    def __len__(self) -> int:
        return len(self._found)

    def search(
        self, roots: Mapping[str, Any], *, avoiding: Any = (), leaving: Collection[object] = ()
    ) -> None:
        self.add(reach.find(roots, KINDS, _DEPTH, avoiding=avoiding), leaving=leaving)

    def add(self, generators: Mapping[str, Any], *, leaving: Collection[object]) -> None:
        known = {*map(id, (*self._found.values(), *leaving, *seeding.GLOBAL_GENERATORS))}
        twins: dict[tuple[str, bytes], str] = {}
        for path, generator in generators.items():
            if id(generator) not in known and not isinstance(generator, random.SystemRandom):
                self._found[path] = generator
                # Two in one object that were seeded alike, for an image and its mask say, stay so.
                twin = path.partition(".")[0], _as_bytes(_state_of(generator))
                self._keys[path] = twins.setdefault(twin, path)

    def found(self) -> list[Any]:
        return list(self._found.values())

    def states(self) -> States:
        return {path: _state_of(generator) for path, generator in self._found.items()}

    def digests(self) -> dict[str, int]:
        return {path: seeding.digest(_as_bytes(state)) for path, state in self.states().items()}

    def restore(self, states: States) -> None:
        for path, state in states.items():
            _set_state(self._found[path], state)

    def reseed(self, *key: int | str, only: Collection[str] | None = None) -> None:
        for path in self._found if only is None else only:
            _seed(self._found[path], seeding.derive(*key, self._keys[path]))

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """Adds to `advancing` on the way out."""
        return self._preserved() if self._found else contextlib.nullcontext()

    @contextlib.contextmanager
    def _preserved(self) -> Iterator[None]:
        before = self.states()
        try:
            yield
        finally:
            self.advancing.update(
                path
                for path, state in before.items()
                if path not in self.advancing
                and _as_bytes(state) != _as_bytes(_state_of(self._found[path]))
            )
            self.restore(before)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
