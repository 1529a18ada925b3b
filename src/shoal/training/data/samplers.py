"""The global batches of a user's DataLoader, in its sampler's order."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from shoal.errors import UsageError
from shoal.training.data import batches, seeding
from shoal.training.data.parts import GlobalBatch, Part
from shoal.training.data.stream_reader import StreamReader
from shoal.training.state import reach

_DEPTH = 4
_PROBED_BATCHES = 4096


class Sampler:
    """A copy of a loader's sampler, so that no epoch depends on those that were drawn before."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._is_batched = loader.batch_sampler is not None
        original = _outermost(loader)
        large = reach.find({"sampler": original}, (Dataset, nn.Module), _DEPTH).values()
        try:
            self._copy: Any = copy.deepcopy(original, {id(x): x for x in (loader.dataset, *large)})
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"the sampler cannot be copied ({error}); give it as a list, or as an object "
                "whose __iter__ begins an epoch"
            ) from error

    def __len__(self) -> int:
        return len(self._copy)

    def __iter__(self) -> Iterator[Part]:
        for item in self._copy:
            if self._is_batched or isinstance(item, list):
                keys = item.tolist() if isinstance(item, Tensor | np.ndarray) else item
                yield Part([int(key) if isinstance(key, np.integer) else key for key in keys])
            else:
                yield _Single([item])

    def read(self, size: int, key: seeding.Key, epoch: int | None) -> StreamReader:
        """In blocks of `size` batches."""
        return StreamReader(self, size, key, epoch=epoch, wrapping=self._copy)

    def set_epoch(self, epoch: int) -> None:
        for sampler in _layers(self._copy):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def load(self, states: dict[int, Any]) -> None:
        layers = _layers(self._copy)
        for depth, state in states.items():
            layers[depth].load_state_dict(state)


def tracked_layers(loader: DataLoader[Any], is_tracked: Callable[[Any], bool]) -> dict[int, Any]:
    layers = enumerate(_layers(_outermost(loader)))
    return {n: x for n, x in layers if is_tracked(x) and hasattr(x, "load_state_dict")}


def _outermost(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _layers(sampler: Any) -> list[Any]:
    """A batch sampler wraps another."""
    layers = [sampler]
    while len(layers) < _DEPTH and (inner := getattr(layers[-1], "sampler", None)) is not None:
        layers.append(inner)
    return layers


class _Single(Part):
    """Of a loader with `batch_size=None`, whose dataset makes a batch from one key."""


def key_of(part: Part) -> Any:
    """What such a loader would give its dataset."""
    return part.keys[0] if isinstance(part, _Single) else list(part.keys)


class SamplerSource:
    """Every replica draws the whole order, which is only indices, and loads its own share."""

    def __init__(self, loader: DataLoader[Any], seed: int, micro_batches: int) -> None:
        self._loader, self._seed, self._micro_batches = loader, seed, micro_batches
        self.steps_per_epoch: int | None = None
        """By the sampler's `len`, which may be an estimate. No step depends on it."""
        with contextlib.suppress(TypeError, NotImplementedError), seeding.preserved():
            seeding.reseed(seed, "sampler", 0)
            self.steps_per_epoch = -(-len(Sampler(loader)) // micro_batches)
        self._epoch, self._offset = -1, 0
        self._sampler: Sampler | None = None
        self._opening = ""
        self.states: dict[int, Any] = {}
        """Those that the sampler's tracked layers had when the epoch began."""

    def probe(self) -> str:
        """A digest of how an epoch would begin now, which changes if the sampler does."""
        with seeding.preserved():
            reader = Sampler(self._loader).read(_PROBED_BATCHES, (self._seed, "probe"), 0)
            return _chain("", reader.read())

    def batch_at(self, epoch: int, offset: int) -> GlobalBatch:
        if epoch != self._epoch or offset < self._offset:
            self._rewind(epoch)
        while self._offset < offset and self._current.parts:
            self._offset += 1
            self._advance(self._current.order)
        if not self._current.parts:
            raise other_order() if offset else UsageError("the DataLoader yields no batch")
        return self._current

    def peek(self, epoch: int, offset: int) -> GlobalBatch | None:
        is_next = (epoch, offset) == (self._epoch, self._offset + 1) and self._next
        return GlobalBatch(self._next, ends_epoch=False) if is_next else None

    def _rewind(self, epoch: int) -> None:
        used, earlier = self._sampler, self._opening
        self._sampler, self._epoch, self._offset = Sampler(self._loader), epoch, 0
        self._sampler.load(self.states)
        self._reader = self._open(self._sampler, epoch)
        self._next: list[Part] = self._reader.read()
        self._advance("")
        self._opening = self._current.order
        is_the_same = self._opening == earlier and not self.states
        if (
            used is not None
            and is_the_same
            and _chain("", self._open(used, epoch).read()) != earlier
        ):
            raise UsageError(
                "the sampler counts its own epochs, which a newcomer's would not know of; "
                "let it take the epoch from set_epoch(epoch)"
            )

    def _open(self, sampler: Sampler, epoch: int) -> StreamReader:
        return sampler.read(self._micro_batches, (self._seed, "sampler", epoch), epoch)

    def _advance(self, order: str) -> None:
        parts, self._next = self._next, self._reader.read()
        self._current: GlobalBatch = GlobalBatch(parts, not self._next, order, _chain(order, parts))


def other_order() -> UsageError:
    return UsageError(
        "the sampler does not give the order that the job has followed in this epoch; it may "
        "depend only on the epoch, on seeded generators and on its own tracked state"
    )


def _chain(order: str, parts: list[Part]) -> str:
    return batches.digest([order, *(repr(part.keys) for part in parts)]).value
