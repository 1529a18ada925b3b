"""Plain data in a form that rides in a message, or stands in a manifest."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from shoal.training.state import codec
from shoal.training.state.tensors import Packed


class Encoded(Struct, frozen=True):
    form: Any
    tensors: list[Packed]

    @classmethod
    def of(cls, value: Any, name: str) -> "Encoded":
        """A copy. `name` is for the error, if the value is not plain data."""
        tensors: list[Packed] = []

        def keep(_: codec.Path, tensor: Tensor) -> int:
            tensors.append(Packed.of(tensor))
            return len(tensors) - 1

        return cls(codec.encode(value, (name,), keep), tensors)

    def decode(self, device: torch.device | None = None) -> Any:
        """Tensors that were not on the CPU go to `device`."""
        target = device or torch.device("cpu")
        return codec.decode(self.form, [p.spec.place(p.unpack(), target) for p in self.tensors])
