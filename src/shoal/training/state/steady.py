"""Which tracked tensors have stayed the same lately. It is a guess, on which no result rests."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.training.state.marks import is_dense, same_bits, sample
from shoal.training.state.snapshot import Snapshot


class _Sighting(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"
    """Weak, so that a tensor which the script replaces is freed."""
    version: int
    offset: int
    like: Tensor
    """On the meta device."""
    values: Tensor


class SteadyTensors:
    def __init__(self) -> None:
        self._latest: dict[str, _Sighting] = {}
        self._steady: dict[str, _Sighting] = {}

    def survey(self, snapshot: Snapshot) -> None:
        """Those that are as the last survey found them count as steady until the next."""
        latest = {
            name: _sight(tensor)
            for name, tensor in zip(snapshot.outline.tensor_names(), snapshot.tensors, strict=True)
            if is_dense(tensor) and tensor.numel() and not (tensor.is_conj() or tensor.is_neg())
        }
        self._steady = {
            name: now
            for name, now in latest.items()
            if (before := self._latest.get(name))
            and before.storage() is now.storage()
            and before.version == now.version
            and same_bits([before.values], [now.values])
        }
        self._latest = latest

    def live(self) -> Iterator[tuple[str, Tensor]]:
        """Safe in any thread, though training may write to a tensor while it is read."""
        for name, (reference, _, offset, like, _) in self._steady.items():
            if (storage := reference()) is not None and storage.nbytes():
                tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
                yield name, tensor.set_(storage, offset, like.shape, like.stride())


def _sight(tensor: Tensor) -> _Sighting:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    storage, offset = weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset())
    return _Sighting(storage, tensor._version, offset, like, sample(tensor).clone())
