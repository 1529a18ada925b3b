"""One pass over a step, from this replica's backward calls to the whole batch's gradient."""

import functools
import operator
import time
from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from shoal.distributed import tree
from shoal.distributed.layout import Layout
from shoal.distributed.partial import Gradients, Offer, PartialSum, BufferPool, add_into
from shoal.errors import ShoalError, UsageError
from shoal.training.checks import hooks
from shoal.training.checks.data_check import DataCheck, Reload
from shoal.training.checks.guards import PassConditions, Guards
from shoal.training.replica.manager import RedoError, ReplicaManager
from shoal.training.state.buffers import NewBuffers
from shoal.training.tally import PackedTally, Tally

_KEPT_LAYOUTS = 4


class _Report(Struct, array_like=True):
    layout: int
    offer: Offer
    present: list[bytes]
    tallies: list[PackedTally]
    buffers: NewBuffers | None
    pace: float
    conditions: PassConditions
    reload: Reload | None


class Verdict(Struct, array_like=True):
    offers: list[Offer]
    present: bytes
    needs_padding: bool
    tally: PackedTally
    buffers: NewBuffers | None
    paces: tuple[float, ...] | None
    audit: bool
    reload: bool
    """Whether the next pass checks its data."""
    checkpoint_age: float


class Workspace:
    """What passes share, so that a step allocates nothing."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._slabs: BufferPool | None = None

    def prepare(self, parameters: list[Tensor]) -> tuple[Layout, BufferPool]:
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            devices = {parameter.device for parameter in parameters} or {torch.device("cpu")}
            if len(devices) > 1:
                raise UsageError(
                    f"the trainable parameters are on {' and '.join(sorted(map(str, devices)))}; "
                    "move them all to run.device"
                )
            if (
                len(self._layouts) == _KEPT_LAYOUTS
                or self._slabs is None
                or (self._slabs.device not in devices)
            ):
                self._layouts, self._slabs = {}, BufferPool(devices.pop())
            self._layouts[key] = Layout(parameters)
        assert self._slabs is not None
        return self._layouts[key], self._slabs

    def reset(self) -> None:
        """Between loops a script may convert its parameters, or move them."""
        self._layouts = {}


class GradientSum:
    """One attempt at a pass. If the group changes, it is thrown away whole."""

    def __init__(
        self,
        manager: ReplicaManager,
        guards: Guards,
        data_check: DataCheck,
        layout: Layout,
        slabs: BufferPool,
        micro_batches: int,
        samples: int,
    ) -> None:
        self.share = manager.share(micro_batches)
        self.began_at = time.monotonic()
        self.tally = Tally()
        """Of the micro-batch in hand."""
        self.buffers: NewBuffers | None = None
        self.reload: Reload | None = None
        self.pace = 0.0
        self._moving = False
        self._manager, self._layout, self._slabs = manager, layout, slabs
        self._guards, self._data_check, self._samples = guards, data_check, samples
        self._modes: dict[str, bytes] = {}
        self._partial = PartialSum(layout, slabs, micro_batches, self.share)
        self._gradients: Gradients = {}
        self._tallies: dict[tree.Node, Tally] = {}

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

    def finish_micro_batch(self, index: int) -> None:
        if self._manager.size > 1 and not self._modes:
            self._modes = self._guards.modes(self._layout.parameters[i] for i in self._gradients)
        self._partial.add(index, self._gradients)
        self._tallies[index, index + 1] = self.tally
        self._gradients, self.tally = {}, Tally()

    def stop_the_clock(self) -> None:
        self.pace = (time.monotonic() - self.began_at) / len(self.share) if self.share else 0.0

    def exchange(
        self, topic: str, draws: dict[str, int], wants_audit: Callable[[], bool]
    ) -> tuple[Verdict, Tally]:
        """One round, after which the parameters hold the whole batch's gradient."""
        manager, partial = self._manager, self._partial
        tallies = [tree.fold(node, self._tallies, operator.add).pack() for node in partial.nodes]
        report = _Report(
            self._layout.checksum,
            partial.offer(),
            partial.present,
            tallies,
            self.buffers,
            self.pace,
            PassConditions(draws, self._modes),
            self.reload,
        )
        group = manager.group
        decide = functools.partial(self._decide, wants_audit=wants_audit)
        try:
            verdict = manager.attempt(
                topic, report, decide, (_Report, Verdict), self._finish, self.began_at
            )
        except RedoError:
            if self._moving:
                self._slabs.abandon()
            raise
        if verdict.paces and manager.group is group:
            manager.paces = verdict.paces
        tally = verdict.tally.unpack()
        self._publish(verdict, tally)
        return verdict, tally

    def _collect(self) -> None:
        """Take the gradients off the parameters, so that autograd never adds in its own order."""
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
                fresh[index] = gradient.clone() if address in addresses else gradient
                addresses.add(address)
        add_into(self._gradients, fresh)

    def _decide(self, reports: list[_Report], wants_audit: Callable[[], bool]) -> Verdict:
        if len({report.layout for report in reports}) > 1:
            raise ShoalError(
                "the replicas disagree on which parameters are frozen; "
                "change requires_grad alike on all of them, outside the inner loop"
            )
        self._guards.compare([report.conditions for report in reports])
        masks = {mask for report in reports for mask in report.present}
        present = bytes(map(max, zip(*masks, strict=True)))
        sums = {
            node: packed.unpack()
            for report in reports
            for node, packed in zip(report.offer.nodes, report.tallies, strict=True)
        }
        root = self._partial.root
        tally = tree.fold(root, sums, operator.add)
        if any(present[index] for index in tally.sparse):
            raise ShoalError(
                "a parameter's gradient is sparse in some micro-batches and dense in others; "
                "build its embedding with sparse=False"
            )
        paces = self._manager.balancer.observe(root[1], [report.pace for report in reports])
        offers = [report.offer for report in reports]
        step = self._manager.job.progress.step
        return Verdict(
            offers,
            present,
            len(masks) > 1,
            tally.pack(),
            reports[0].buffers,  # Rank 0 always computes micro-batch 0.
            paces,
            wants_audit(),
            self._data_check.compare([report.reload for report in reports], step),
            self._manager.checkpoints.saver.age,
        )

    def _correction(self, verdict: Verdict) -> float:
        return self._samples / verdict.tally.weight if verdict.tally.weight else 1.0

    def _finish(self, verdict: Verdict) -> None:
        manager, partial, self._moving = self._manager, self._partial, True
        if not any(verdict.present):
            return
        if manager.size == 1:
            partial.scale(verdict.present, self._correction(verdict))
            return
        communicator = manager.communicator(self._slabs.device)
        if verdict.needs_padding:
            partial.pad(verdict.present)
            manager.group.barrier()
        communicator.finish(partial, verdict.offers, verdict.present, self._correction(verdict))

    def _publish(self, verdict: Verdict, tally: Tally) -> None:
        parameters, views = self._layout.parameters, self._partial.slabs[0].views(self._layout)
        for parameter, view, present in zip(parameters, views, verdict.present, strict=True):
            if present:
                parameter.grad = view
        for index, gradient in tally.sparse.items():
            scaled = gradient * self._correction(verdict)
            parameters[index].grad = scaled.to(parameters[index].device)
