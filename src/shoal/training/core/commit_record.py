"""What replicas report of a pass over a step, and the record that they commit. A pure decision."""

import operator

from msgspec import Struct

from shoal.distributed import tree
from shoal.distributed.plan import Plan
from shoal.distributed.reducer import BufferNames
from shoal.errors import ShoalError
from shoal.training.checks.data_check import Reload
from shoal.training.checks.guards import PassConditions
from shoal.training.core.forecast import Forecast, Observation
from shoal.training.core.tally import PackedTally
from shoal.training.state.buffers import NewBuffers
from shoal.training.state.progress import StreamPosition


class Report(Struct, array_like=True):
    """Of one process."""

    layout: int
    """Its checksum."""
    buffer_names: BufferNames
    present: list[bytes]
    """For each of the replica's nodes."""
    tallies: dict[tree.Node, PackedTally]
    buffers: NewBuffers | None
    pace: float
    conditions: PassConditions
    reload: Reload | None
    positions: dict[int, StreamPosition]
    """Of the streams in its share, after this step."""
    observation: Observation | None


class CommitRecord(Struct, array_like=True):
    """All that a pass leaves besides dense gradients. It is the same at any number of replicas."""

    tally: PackedTally
    present: bytes
    """Which parameters have a dense gradient."""
    buffers: NewBuffers | None
    positions: list[StreamPosition]
    ends_epoch: bool


class Schedule(Struct, array_like=True):
    """What the leader has decided by its clock. None of it changes the bits."""

    paces: tuple[float, ...] | None
    audit: bool
    reload: bool
    """Whether the next pass checks its data."""
    checkpoint_age: float


class Verdict(Struct, array_like=True):
    record: CommitRecord
    schedule: Schedule
    buffer_names: list[BufferNames]
    needs_padding: bool
    """Some nodes lack a gradient that others have."""
    stale: list[int]
    """The gradients that some replica sent too soon."""
    forecast: Forecast | None = None
    """A new one, for the next pass of this kind."""


def decide(
    plan: Plan, reports: list[Report], schedule: Schedule, *, ends_epoch: bool | None
) -> Verdict:
    """`ends_epoch` is None where only the streams' positions can tell."""
    shards = len(reports) // len(plan.shares)
    if any(report.layout != reports[n % shards].layout for n, report in enumerate(reports)):
        raise ShoalError(
            "the replicas disagree on which parameters are frozen; "
            "change requires_grad alike on all of them, outside the inner loop"
        )
    masks = {mask for report in reports for mask in report.present}
    present = bytes(map(max, zip(*masks, strict=True)))
    sums = {node: packed.unpack() for r in reports for node, packed in r.tallies.items()}
    tally = tree.fold(plan.root, sums, operator.add)
    if any(present[index] for index in tally.sparse):
        raise ShoalError(
            "a parameter's gradient is sparse in some micro-batches and dense in others; "
            "build its embedding with sparse=False"
        )
    buffers = next((report.buffers for report in reports if report.buffers), None)
    streams = {index: position for r in reports for index, position in r.positions.items()}
    positions = [streams[index] for index in sorted(streams)]
    if ends_epoch is None:
        ends_epoch = all(position.has_ended for position in positions)
    record = CommitRecord(tally.pack(), present, buffers, positions, ends_epoch)
    # A name for each replica, sent to each, would grow with the square of their number.
    names = [report.buffer_names for report in reports if any(report.buffer_names)]
    stale = {index for r in reports if r.observation for index in r.observation.stale}
    return Verdict(record, schedule, names, len(masks) > 1, sorted(stale))
