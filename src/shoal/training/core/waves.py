"""An attempt on a sharded model, which takes its share in waves of one micro-batch per process.

All processes must go through every wave, since each holds a part of every weight. One that has no
micro-batch in a wave computes another's again, and that counts for nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.distributed import tree
from shoal.distributed.reducer import Gradients, add_into
from shoal.training.core.attempt import Attempt
from shoal.training.core.forecast import Forecast
from shoal.training.core.tally import Tally
from shoal.training.patching import replaced
from shoal.training.shards import scatter_rows
from shoal.training.shards.sharding import Sharding
from shoal.training.shards.units import Unit
from shoal.training.state.shards import as_shard


class WaveAttempt(Attempt):
    """Its reducer holds this process's rows, of all the replica's micro-batches."""

    def __init__(self, sharding: Sharding, *arguments: Any, is_a_mean: bool) -> None:
        super().__init__(*arguments, is_a_mean=is_a_mean)
        self._sharding, self._shards = sharding, sharding.shards
        self._parameters = self._manager.job.state.trainable()
        self._indices = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        whole = (parameter for parameter in self._parameters if type(parameter) is not DTensor)
        self._whole_types = list(dict.fromkeys(parameter.dtype for parameter in whole))
        self._wave, self._counts = range(0), False
        self._arriving: tuple[Unit | None, scatter_rows.Leaves] | None = None
        self._added: set[int] = set()
        """The buckets that have had this wave's leaves."""
        self._waiting: list[Gradients] = []
        """By shard, what may yet grow in this wave."""

    def begin(self, forecast: Forecast | None, purpose: int, *, is_inspected: bool) -> None:
        """Nothing is sent early, since FSDP's collectives have the device's links meanwhile."""

    def take_turn(self, turn: int, *, has_data: bool) -> int | None:
        start = turn - self._shards.rank
        wave = self._wave = range(start, min(start + self._shards.size, self.share.stop))
        self._counts, self._added, self._waiting = has_data, set(), [{} for _ in wave]
        having = self._shards.gather(f"beginning the micro-batches {list(wave)}", has_data, bool)
        if has_data:
            return turn
        return start + having.index(True) if any(having) else None

    def pass_over(self, loss: Any) -> None:
        if isinstance(loss, Tensor) and loss.requires_grad:  # The others wait in theirs.
            with replaced(self, _counts=False, tally=Tally()), self.collecting():
                loss.sum().backward()

    @contextlib.contextmanager
    def collecting(self, *, is_exposed: bool = True) -> Iterator[None]:
        for unit in self._sharding.units:
            unit.reduce = self._reduce
        try:
            with super().collecting():
                yield
        finally:
            for unit in self._sharding.units:
                unit.reduce = None
        whole, self._gradients = self._gradients, {}
        for dtype in self._whole_types:
            alike = {i: gradient for i, gradient in whole.items() if gradient.dtype == dtype}
            self._send(None, alike)
        self._receive()

    def finish_micro_batch(self, index: int) -> None:
        self._shards.meet("ending a micro-batch")
        for bucket in set(range(len(self._layout.buckets))) - self._added:
            self._add(bucket, self._waiting)
        if index in self._wave:
            self._tallies[index, index + 1] = self.tally if self._counts else Tally()
        self.tally = Tally()

    def abandon(self) -> None:
        for unit in self._sharding.units:
            unit.reset()

    def _own_nodes(self) -> list[tree.Node]:
        return list(self._tallies)

    def _set_gradient(self, index: int, total: Tensor) -> None:
        parameter = self._parameters[index]
        if isinstance(parameter, DTensor):
            total = as_shard(total, len(parameter), parameter.device_mesh)
        parameter.grad = total

    def _reduce(self, unit: Unit, pairs: list[tuple[Tensor, Tensor]]) -> None:
        gradients = {self._indices[id(p)]: whole for p, whole in pairs if id(p) in self._indices}
        pairs.clear()
        if self._manager.processes > 1 and not self._tallies:
            self._modes |= self._guards.modes(self._parameters[index] for index in gradients)
        self._send(unit, gradients)

    def _send(self, unit: Unit | None, gradients: Gradients) -> None:
        """One unit's gradients travel while the next one's are computed."""
        self._receive()
        leaves = scatter_rows.scatter(
            self._shards,
            unit.name if unit else "the parameters that are not sharded",
            gradients if self._counts else {},
            self._layout.parameters,
            self._sharding.device,
            by_rows=unit is not None,
        )
        self._arriving = leaves and (unit, leaves)

    @torch.no_grad()
    def _receive(self) -> None:
        """A unit's leaves go into the tree at once, or together they would be a whole gradient."""
        if self._arriving is None:
            return
        (unit, wait), self._arriving = self._arriving, None
        leaves = wait()[: len(self._wave)]
        buckets = {self._layout.bucket_of[index] for leaf in leaves for index in leaf}
        if unit and buckets & self._added:
            unit.is_reduced_repeatedly = self.must_begin_again = True
        elif unit is None or unit.is_reduced_repeatedly:
            for waiting, leaf in zip(self._waiting, leaves, strict=True):
                add_into(waiting, leaf)
        else:
            for bucket in buckets:
                self._add(bucket, leaves)

    def _add(self, bucket: int, leaves: list[Gradients]) -> None:
        self._added.add(bucket)
        spans = self._layout.buckets[bucket].spans
        for leaf, gradients in zip(self._wave, leaves, strict=True):
            self._reducer.add(leaf, bucket, {i: gradients.pop(i) for i in spans if i in gradients})
