"""One attempt at a pass over a step, from this replica's backward calls to the whole gradient."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shoal.distributed import spill, tree
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.reducer import Gradients, Reducer, add_into
from shoal.training.checks import hooks
from shoal.training.checks.data_check import Reload
from shoal.training.checks.guards import Guards, PassConditions
from shoal.training.core.commit_record import CommitRecord, Report, Verdict
from shoal.training.core.feed import Feed
from shoal.training.core.forecast import Forecast
from shoal.training.core.overlap import Observer, Overlap
from shoal.training.core.profiling import profiled
from shoal.training.core.tally import Tally
from shoal.training.replica.manager import ReplicaManager
from shoal.training.state.buffers import NewBuffers
from shoal.training.state.tensors import shares_storage

Computed = tuple[Gradients, Tally]
"""All that a micro-batch has left, with its gradients in host memory."""


class Attempt:
    """If the group changes, it is thrown away, but for the micro-batch in hand."""

    def __init__(
        self,
        manager: ReplicaManager,
        guards: Guards,
        memory: tuple[Layout, BufferPool],
        feed: Feed,
        *,
        is_a_mean: bool,
    ) -> None:
        self.plan = manager.plan(feed.micro_batches, can_move=feed.can_rebalance)
        self.share = self.plan.shares[manager.rank]
        self.turns = manager.turns(self.share)
        self.must_begin_again = False
        """The attempt is void, though the group is the same."""
        self.began_at = time.monotonic()
        self.tally = Tally()
        """Of the micro-batch in hand."""
        self.is_a_mean = is_a_mean
        """The step's loss is the micro-batches' mean, and not a sum of which they are parts."""
        self._manager, self._guards, self._feed, self._samples = manager, guards, feed, feed.samples
        self._layout, self._pool = memory
        self._pool.reclaim()
        least, size = manager.link.least_size, self._pool.fit(self._layout)
        statement = self._pool.allowance.settle(manager.micro_batches, least, size)
        if statement and manager.rank == 0:
            manager.link.note(statement)
        self._reducer = Reducer(self.plan, manager.rank, *memory)
        self._modes: dict[str, bytes] = {}
        self._gradients: Gradients = {}
        self._tallies: dict[tree.Node, Tally] = {}
        self._has_moved = False
        self._observer: Observer | None = None
        self._overlap: Overlap | None = None

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def gradients(self) -> Gradients:
        """The dense ones of the micro-batch in hand."""
        return self._gradients

    @property
    def device(self) -> torch.device:
        return self._pool.device

    def begin(self, forecast: Forecast | None, purpose: int, *, is_inspected: bool) -> None:
        """Before the first micro-batch. Where there is nothing to hide, a few passes are observed
        all the same, so that there is a forecast when another host joins."""
        manager = self._manager
        communicator = manager.communicator(self.device) if manager.size > 1 else None
        overlaps = communicator is not None and communicator.overlaps
        if self.share and (overlaps or is_inspected):
            self._observer = Observer(self._layout.parameters)
        if communicator and overlaps and forecast and forecast.order:
            self._has_moved = True
            self._overlap = Overlap(communicator, self._reducer, forecast, purpose)
            if not self.share:
                self._overlap.send_the_rest({})

    def take_turn(self, turn: int, *, has_data: bool) -> int | None:
        """The micro-batch to compute for that turn, if any."""
        return turn if has_data else None

    def pass_over(self, loss: Any) -> None:
        """In place of `backward`, for a loss that is to add nothing."""

    def backward(
        self, loss: Tensor, weight: float, scale: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.tally.weight = weight
        self.tally.loss = self.tally.loss + loss.detach().double().reshape(()) * weight
        # Token counts are not known ahead, so the sample count stands in for their sum until
        # the exchange. With the default weights there is nothing left to correct.
        share = loss * (weight / self._samples)
        with self.collecting(is_exposed=False):
            (scale(share) if scale else share).backward()

    def backward_from(self, pairs: list[tuple[Tensor, Tensor]], loss: Tensor, size: int) -> None:
        """For outputs with their gradients of `loss`, which is that of the whole global batch."""
        self.tally.weight, self.tally.loss = size, loss.double().reshape(()) * size
        if pairs:
            with self.collecting(is_exposed=False):
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients)

    @contextlib.contextmanager
    def collecting(self, *, is_exposed: bool = True) -> Iterator[None]:
        """The gradients that arise in it are those of the micro-batch in hand. They are exposed
        unless all that runs in it is one backward call."""
        with hooks.held_back(self._layout.parameters), self._watching(is_exposed):
            yield
        if self._overlap:
            self._overlap.check()
        self._collect()

    def finish_micro_batch(self, index: int) -> None:
        if self._manager.size > 1 and not self._modes:
            self._modes = self._guards.modes(self._layout.parameters[i] for i in self._gradients)
        if self._overlap and index == self.share[-1]:
            self._overlap.send_the_rest(self._gradients)
            self._reducer.keep_last(self._gradients)
        else:
            self._reducer.add_all(index, self._gradients)
            for node in self._reducer.nodes:
                if self._overlap and node[1] == index + 1:
                    self._overlap.send_node(node)
        self._tallies[index, index + 1] = self.tally
        self._gradients, self.tally = {}, Tally()

    def set_aside(self) -> Computed:
        """In place of finishing the micro-batch in hand, for a later attempt to `take_up`."""
        gradients = self._gradients
        return {i: spill.to_host(gradients.pop(i)) for i in list(gradients)}, self.tally

    def take_up(self, index: int, computed: Computed) -> None:
        """In place of computing that micro-batch."""
        gradients, self.tally = computed
        self._gradients = {i: spill.to_device(g, self.device) for i, g in gradients.items()}
        if index == self.share[-1]:  # It would pass for one with no gradients.
            self._observer = None

    def measure_pace(self) -> float:
        return (time.monotonic() - self.began_at) / len(self.share) if self.share else 0.0

    def report(
        self, buffers: NewBuffers | None, pace: float, draws: dict[str, int], reload: Reload | None
    ) -> Report:
        reducer, stale = self._reducer, self._overlap.stale if self._overlap else set()
        is_leader = self._manager.rank == 0
        return Report(
            self._layout.checksum,
            reducer.buffer_names,
            list(map(bytes, reducer.present)),
            {n: tree.fold(n, self._tallies, operator.add).pack() for n in self._own_nodes()},
            buffers,
            pace,
            PassConditions(draws, self._modes, self._feed.order),
            reload,
            self._feed.positions_after([turn for turn in self.turns if turn in self.share]),
            self._observer.report(stale, with_order=is_leader) if self._observer else None,
        )

    def exchange(self, verdict: Verdict) -> None:
        """Afterwards the reducer holds the total, which the script cannot see yet."""
        manager, reducer, record = self._manager, self._reducer, verdict.record
        self._has_moved = True
        with profiled("shoal.exchange"):
            late, scale, pads = record.present, self._correction(record), verdict.needs_padding
            if manager.size == 1:
                reducer.scale(late, scale)
                return
            communicator = manager.communicator(self.device)
            if self._overlap:
                sent = bytearray(map(min, self._overlap.early, record.present))
                for index in verdict.stale:
                    sent[index] = False
                late = bytes(map(operator.sub, record.present, sent))
                communicator.finish_early(will_write=scale != 1 or bool(verdict.stale))
                reducer.scale(bytes(sent), scale)
                reducer.restore(late)
            if pads:
                reducer.pad(late)
            names = verdict.buffer_names[manager.shards.rank :: manager.shards.size]
            communicator.reduce(reducer, names, late, scale, was_padded=pads)

    def publish(self, record: CommitRecord, sparse: dict[int, Tensor]) -> None:
        """Once the pass has committed."""
        parameters = self._layout.parameters
        totals = {i: total for i, total in enumerate(self._reducer.total) if record.present[i]}
        for index, gradient in self._pool.lend(totals).items():
            self._set_gradient(index, gradient)
        for index, gradient in sparse.items():
            scaled = gradient * self._correction(record)
            parameters[index].grad = scaled.to(parameters[index].device)

    def discard(self) -> None:
        if self._has_moved:
            self._pool.abandon()
        self._reducer.release()
        self._overlap, self._gradients = None, {}

    def abandon(self) -> None:
        """The group goes on, so no message of this attempt may be left on its way."""
        if self._overlap:
            self._manager.close_communicator()
            self.discard()

    def _own_nodes(self) -> list[tree.Node]:
        """Those of which this process has computed every micro-batch."""
        return self._reducer.nodes

    def _set_gradient(self, index: int, total: Tensor) -> None:
        self._layout.parameters[index].grad = total

    def _watching(self, is_exposed: bool) -> contextlib.AbstractContextManager[None]:
        if not self._observer or len(self._tallies) + 1 < len(self.share):
            return contextlib.nullcontext()
        if not self._overlap:
            return self._observer.watching(None)
        send = functools.partial(self._overlap.on_addition, self._gradients, is_exposed)
        return self._observer.watching(send)

    def _collect(self) -> None:
        """Takes the gradients off the parameters, so that autograd never adds in its own order."""
        fresh: Gradients = {}
        for index, parameter in enumerate(self._layout.parameters):
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if gradient.is_sparse:
                self.tally.add_sparse(index, gradient)
            else:
                # Autograd may give out a view: of another parameter's gradient, or of a buffer that
                # the next backward pass fills again, as a CUDA graph's is.
                own = gradient.clone() if shares_storage(gradient) else gradient
                fresh[index] = own.resolve_conj().resolve_neg()
        add_into(self._gradients, fresh)

    def _correction(self, record: CommitRecord) -> float:
        weight = record.tally.weight
        return self._samples / weight if weight and self.is_a_mean else 1.0
