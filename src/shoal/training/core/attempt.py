"""One attempt at a pass over a step, from this replica's backward calls to the whole gradient."""

import operator
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import record_function

from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.plan import make_plan
from shoal.distributed.reducer import Gradients, Reducer, add_into
from shoal.training.checks import hooks
from shoal.training.checks.data_check import Reload
from shoal.training.checks.guards import Guards, PassConditions
from shoal.training.core.commit import CommitRecord, Report, Verdict
from shoal.training.core.feed import Feed
from shoal.training.core.tally import Tally
from shoal.training.replica.manager import ReplicaManager
from shoal.training.state.buffers import NewBuffers


class Attempt:
    """If the group changes, it is thrown away whole."""

    def __init__(
        self,
        manager: ReplicaManager,
        guards: Guards,
        memory: tuple[Layout, BufferPool],
        feed: Feed,
        *,
        is_a_mean: bool,
    ) -> None:
        self.plan = make_plan(feed.micro_batches, manager.paces)
        self.share = self.plan.shares[manager.rank]
        self.began_at = time.monotonic()
        self.tally = Tally()
        """Of the micro-batch in hand."""
        self.buffers: NewBuffers | None = None
        self.is_a_mean = is_a_mean
        """Of the micro-batches' losses. If not, their gradients are parts of one sum already."""
        self._manager, self._guards, self._feed, self._samples = manager, guards, feed, feed.samples
        self._layout, self._pool = memory
        self._reducer = Reducer(self.plan, manager.rank, *memory)
        self._modes: dict[str, bytes] = {}
        self._gradients: Gradients = {}
        self._tallies: dict[tree.Node, Tally] = {}
        self._has_moved = False

    def backward(
        self, loss: Tensor, weight: float, scale: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.tally.weight = weight
        self.tally.loss = self.tally.loss + loss.detach().double().reshape(()) * weight
        # Token counts are not known ahead, so the sample count stands in for their sum until
        # the exchange. With the default weights there is nothing left to correct.
        share = loss * (weight / self._samples)
        with hooks.held_back(self._layout.parameters):
            (scale(share) if scale else share).backward()
        self._collect()

    def backward_from(self, pairs: list[tuple[Tensor, Tensor]], loss: Tensor, size: int) -> None:
        """For outputs with their gradients of `loss`, which is that of the whole global batch."""
        self.tally.weight, self.tally.loss = size, loss.double().reshape(()) * size
        if pairs:
            with hooks.held_back(self._layout.parameters):
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients)
        self._collect()

    def finish_micro_batch(self, index: int) -> None:
        if self._manager.size > 1 and not self._modes:
            self._modes = self._guards.modes(self._layout.parameters[i] for i in self._gradients)
        self._reducer.add_all(index, self._gradients)
        self._tallies[index, index + 1] = self.tally
        self._gradients, self.tally = {}, Tally()

    def measure_pace(self) -> float:
        return (time.monotonic() - self.began_at) / len(self.share) if self.share else 0.0

    def report(self, pace: float, draws: dict[str, int], reload: Reload | None) -> Report:
        reducer = self._reducer
        return Report(
            self._layout.checksum,
            reducer.buffer_names,
            list(map(bytes, reducer.present)),
            [tree.fold(node, self._tallies, operator.add).pack() for node in reducer.nodes],
            self.buffers,
            pace,
            PassConditions(draws, self._modes, self._feed.order),
            reload,
            self._feed.positions_after(self.share),
        )

    def exchange(self, verdict: Verdict) -> None:
        """Afterwards the reducer holds the total, which the script cannot see yet."""
        manager, reducer, record = self._manager, self._reducer, verdict.record
        self._has_moved = True
        if not any(record.present):
            return
        with record_function("shoal.exchange"):
            if manager.size == 1:
                reducer.scale(record.present, self._correction(record))
                return
            communicator = manager.communicator(self._pool.device)
            if verdict.needs_padding:
                reducer.pad(record.present)
                manager.group.barrier()
            scale = self._correction(record)
            communicator.reduce(reducer, verdict.buffer_names, record.present, scale)

    def publish(self, record: CommitRecord, sparse: dict[int, Tensor]) -> None:
        """Once the pass has committed."""
        parameters = self._layout.parameters
        for index, total in enumerate(self._reducer.total):
            if record.present[index]:
                parameters[index].grad = total
        for index, gradient in sparse.items():
            scaled = gradient * self._correction(record)
            parameters[index].grad = scaled.to(parameters[index].device)

    def discard(self) -> None:
        if self._has_moved:
            self._pool.abandon()

    def _collect(self) -> None:
        """Takes the gradients off the parameters, so that autograd never adds in its own order."""
        fresh: Gradients = {}
        addresses = set()
        for index, parameter in enumerate(self._layout.parameters):
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if gradient.is_sparse:
                self.tally.add_sparse(index, gradient)
            else:  # Autograd can hand two parameters views of one tensor.
                address = gradient.data_ptr()
                own = gradient.clone() if address in addresses else gradient
                fresh[index] = own.resolve_conj().resolve_neg()
                addresses.add(address)
        add_into(self._gradients, fresh)

    def _correction(self, record: CommitRecord) -> float:
        weight = record.tally.weight
        return self._samples / weight if weight and self.is_a_mean else 1.0
