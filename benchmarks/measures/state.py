"""What it costs to move the training state: to a newcomer, and into a checkpoint."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean, median

from benchmarks import processes
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.changes import add_worker
from benchmarks.plan import Model, Plan
from benchmarks.report import Row, at_most
from benchmarks.steplog import gaps_ms, ordinary_step_ms

TRANSFER_PLAN = Plan("mlp-100m", batch_size=8, micro_batches=2)
CHECKPOINT_PLAN = Plan("mlp-10m", batch_size=32, micro_batches=2, checkpoint_every=12)
CHECKPOINTS = 3
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class PlainCopy:
    """Copies of the weights and both Adam moments. New memory costs page faults on top."""

    new_memory_ms: float
    touched_memory_ms: float
    gradient_bytes: int


@dataclass(frozen=True)
class Stalls:
    first_ms: float
    later_ms: float
    with_writing_ms: float


def plain_copy(model: Model) -> PlainCopy:
    return PlainCopy(**json.loads(processes.run(processes.program("copy_state", model))))


def transfer(repeats: int) -> Iterator[Row]:
    """The gap when a newcomer needs 100M parameters and their Adam state."""
    gaps, steps, copies = [], [], []
    for _ in range(repeats):
        with ShoalJob(TRANSFER_PLAN, workers=1) as job:
            steps.append(ordinary_step_ms(job.wait_for_steps(4)))
            gaps.append(add_worker(job).gap_ms)
        copies.append(plain_copy(TRANSFER_PLAN.model))
    # A newcomer has no optimizer state yet, so whatever it receives lands in new memory.
    allowed = [step + 1.5 * copy.new_memory_ms for step, copy in zip(steps, copies, strict=True)]
    label = "Gap when a newcomer needs 100M parameters and Adam state"
    yield Row(label, "ms", gaps, "a step + 1.5 x a copy into new memory", allowed, at_most(1))
    yield Row("100M MLP, a step of one replica", "ms", steps)
    yield _copies_row("100M MLP", copies)


def checkpoint(repeats: int) -> Iterator[Row]:
    """How long a checkpoint stalls training."""
    stalls, copies = [], []
    for _ in range(repeats):
        stalls.append(_checkpoint_stalls())
        copies.append(plain_copy(CHECKPOINT_PLAN.model))
    clone = "a copy into new memory", [copy.new_memory_ms for copy in copies]
    first = [stall.first_ms for stall in stalls]
    later = [stall.later_ms for stall in stalls]
    with_writing = [stall.with_writing_ms for stall in stalls]
    yield Row("Stall of the first checkpoint", "ms", first, *clone, at_most(1.5))
    yield Row("Stall of a later checkpoint", "ms", later, *clone, at_most(1.5))
    yield Row("Time lost per checkpoint, writing included", "ms", with_writing, *clone)
    yield _copies_row("10M MLP", copies)


def _checkpoint_stalls() -> Stalls:
    period = CHECKPOINT_PLAN.checkpoint_every
    last_step = (CHECKPOINTS + 1) * period - 1
    with ShoalJob(CHECKPOINT_PLAN) as job:
        job.wait_until(lambda: len(job.timeline()) > last_step, f"step {last_step}")
        # gaps[n] follows step n.
        gaps = gaps_ms(job.timeline()[: last_step + 1])
    # Either estimate can only err upwards and hide a stall: early steps may still be warming up,
    # and later ones share the cores with the writer.
    ordinary = min(median(gaps[WARM_UP_STEPS : period - 1]), median(gaps))
    # A snapshot holds up the step that follows it, or, if it overlaps that step, the next.
    stalls = [
        max(gaps[steps_done - 1 : steps_done + 1]) - ordinary
        for steps_done in range(period, last_step, period)
    ]
    # The writer runs behind the training, but competes with it for the cores.
    with_writing = (mean(gaps[period - 1 :]) - ordinary) * period
    return Stalls(stalls[0], mean(stalls[1:]), with_writing)


def _copies_row(model: str, copies: list[PlainCopy]) -> Row:
    return Row(
        f"{model}, a copy of the state into new memory",
        "ms",
        [copy.new_memory_ms for copy in copies],
        "a copy into touched memory",
        [copy.touched_memory_ms for copy in copies],
    )
