"""All that is added up over a step besides dense gradients: the loss, the weights, `step.add`'s
values, sparse gradients and records. They ride in the round's messages, along the same tree."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.state.encoded import Encoded
from shoal.training.state.tensors import Packed

Value = int | float | Tensor


class Tally:
    def __init__(self) -> None:
        self.weight = 0.0
        self.loss: Value = 0.0
        """Times the weight."""
        self.totals: dict[str, Value] = {}
        self.sparse: dict[int, Tensor] = {}
        self.records: list[Any] = []
        """Plain data, in the micro-batches' order. It is encoded late: that waits for a GPU."""

    def __add__(self, other: "Tally") -> "Tally":
        total = Tally()
        total.weight, total.loss = (
            self.weight + other.weight,
            _plain(self.loss) + _plain(other.loss),
        )
        total.totals = {name: _plain(value) for name, value in self.totals.items()}
        total.sparse, total.records = dict(self.sparse), self.records + other.records
        for name, value in other.totals.items():
            total.add_total(name, _plain(value))
        for index, gradient in other.sparse.items():
            total.add_sparse(index, gradient)
        return total

    def add_total(self, name: str, value: Value) -> None:
        known = self.totals.get(name)
        if known is not None and _shape(known) != _shape(value):
            raise UsageError(
                f"step.add got {name} with shapes {_shape(known)} and {_shape(value)}; "
                "sum it over the micro-batch first"
            )
        self.totals[name] = value if known is None else known + value

    def add_sparse(self, index: int, gradient: Tensor) -> None:
        known = self.sparse.get(index)
        # Both sides are coalesced, so each row is the sum of at most two, in any order.
        gradient = gradient.coalesce().to("cpu", copy=True)  # Its values may be a dense one's too.
        self.sparse[index] = gradient if known is None else (known + gradient).coalesce()

    def pack(self) -> "PackedTally":
        totals = {name: _plain(value) for name, value in self.totals.items()}
        return PackedTally(
            self.weight,
            float(self.loss),
            {name: Packed.of(v) if isinstance(v, Tensor) else v for name, v in totals.items()},
            {
                index: (Packed.of(g.indices()), Packed.of(g.values()), tuple(g.shape))
                for index, g in self.sparse.items()
            },
            [r if isinstance(r, Encoded) else Encoded.of(r, "a batch's") for r in self.records],
        )


class PackedTally(Struct, array_like=True):
    weight: float
    loss: float
    totals: dict[str, int | float | Packed]
    sparse: dict[int, tuple[Packed, Packed, tuple[int, ...]]]
    records: list[Encoded]

    def unpack(self) -> Tally:
        tally = Tally()
        tally.weight, tally.loss, tally.records = self.weight, self.loss, self.records
        for name, value in self.totals.items():
            tally.totals[name] = value.unpack() if isinstance(value, Packed) else value
        for index, (indices, values, shape) in self.sparse.items():
            tally.sparse[index] = torch.sparse_coo_tensor(
                indices.unpack(), values.unpack(), shape, is_coalesced=True, check_invariants=False
            )
        return tally


def as_value(name: str, value: Any) -> Value:
    """Tensors stay on their device for now: reading one would make a GPU wait."""
    if type(value) in (int, float):
        number: Value = value
        return number
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"step.add sums numbers and tensors, and {name} is a {type(value).__name__}"
        ) from None
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)


def _plain(value: Value) -> Value:
    if not isinstance(value, Tensor):
        return value
    return value.cpu() if value.ndim else value.item()


def _shape(value: Value) -> list[int]:
    return list(value.shape) if isinstance(value, Tensor) else []
