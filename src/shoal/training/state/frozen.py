"""Weights that training leaves alone, and that need not be sent or stored again.

Nothing here is trusted for the result: they are always compared by a checksum of all their values.
"""

from collections.abc import Iterator, Mapping

import xxhash
from torch import Tensor

from shoal.training.state.marks import is_dense, same_bits, sample
from shoal.training.state.shards import local
from shoal.training.state.snapshot import Snapshot
from shoal.training.state.tensors import raw_bytes
from shoal.training.state.tracked import TrackedState

Digests = dict[str, int]
"""By the owner's name, a dot and the key."""


class FrozenWeights:
    def __init__(self, state: TrackedState) -> None:
        self._state = state
        self._samples: dict[tuple[str, str], Tensor] = {}

    def begin_loop(self) -> None:
        self._samples = {place: sample(weight).clone() for place, weight in self._without_grad()}

    def unchanged(self) -> set[tuple[str, str]]:
        """Their owners and keys. An average or a teacher has no gradient either, but moves."""
        return {
            place
            for place, weight in self._without_grad()
            if place not in self._samples or same_bits([self._samples[place]], [sample(weight)])
        }

    def digests(self) -> Digests:
        return {
            f"{owner}.{key}": weight_digest(weight) for (owner, key), weight in self._without_grad()
        }

    def _without_grad(self) -> Iterator[tuple[tuple[str, str], Tensor]]:
        for owner, module in self._state.modules.items():
            for key, weight in module.named_parameters(remove_duplicate=False):
                if not weight.requires_grad and is_dense(weight):
                    yield (owner, key), local(weight)


def find_held(snapshot: Snapshot, digests: Mapping[str, int]) -> list[int]:
    """The numbers of the snapshot's tensors that whoever has those digests holds already."""
    claimed = {
        entry.tensor: digests[name]
        for entry in snapshot.outline.entries
        if (name := f"{entry.owner}.{entry.key}") in digests
    }
    return [n for n, digest in claimed.items() if weight_digest(snapshot.tensors[n]) == digest]


def weight_digest(tensor: Tensor) -> int:
    # Kernels round by memory order, so that must be the same too.
    checksum = xxhash.xxh3_64(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
    checksum.update(raw_bytes(tensor))
    return checksum.intdigest()
