"""What a resize or a failure costs the survivor, and how long a newcomer takes to arrive."""

import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.jobs.base import ElasticJob
from benchmarks.jobs.peers import ShoalTorchrunJob, TorchftJob, TorchrunJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.changes import add_worker, remove_worker
from benchmarks.measures.interleave import interleave
from benchmarks.plan import Plan
from benchmarks.report import Row, at_most
from benchmarks.steplog import ordinary_step_ms

PLAN = Plan("mlp-1m", batch_size=80, micro_batches=8)
# torchrun has only checkpoints to carry its state over a restart.
TORCHRUN_PLAN = replace(PLAN, checkpoint_every=50)
WARM_UP_STEPS = 5
ORDINARY_STEPS = 10
LIVENESS_TIMEOUT = 3
# The longest gap allowed for each change, in ordinary steps of one replica.
GAP_TARGETS = {"scale-out": 1.5, "scale-in": 1.5, "SIGTERM": 1.5, "SIGKILL": 2.0}
ARRIVAL = "From scale-out to the first step at the new size"

Timings = dict[str, float]


def measure(repeats: int) -> Iterator[Row]:
    """Gaps on scale-out, scale-in, SIGTERM and SIGKILL; warm and cold starts."""
    trials: list[Callable[[], Timings]] = [
        lambda: _go_through_changes(ShoalJob(PLAN)),
        lambda: _go_through_changes(TorchftJob(PLAN)),
        _cold_start,
    ]
    shoal, torchft, cold = map(_by_name, interleave(trials, repeats))
    for change, steps in GAP_TARGETS.items():
        gap = partial(Row, f"Longest gap on {change}", "ms", shoal[change])
        yield gap("a step of one replica", shoal["step"], at_most(steps))
        yield gap("torchft", torchft[change], at_most(1))
    yield Row(ARRIVAL, "s", shoal["arrival"], "torchft", torchft["arrival"], at_most(0.25))
    yield Row(f"{ARRIVAL}, cold start", "s", cold["arrival"], "torchft", torchft["arrival"])
    yield Row(
        "Longest gap on scale-out, cold start",
        "ms",
        cold["scale-out"],
        "torchft",
        torchft["scale-out"],
    )


def torchrun(repeats: int) -> Iterator[Row]:
    """A plain DDP program through the same changes, under `shoal torchrun` and under torchrun."""
    trials: list[Callable[[], Timings]] = [
        lambda: _go_through_changes(ShoalTorchrunJob(TORCHRUN_PLAN)),
        lambda: _go_through_changes(TorchrunJob(TORCHRUN_PLAN)),
    ]
    shoal, peer = map(_by_name, interleave(trials, repeats))
    for change in ("scale-out", "SIGTERM", "SIGKILL"):
        label = f"Plain DDP program, longest gap on {change}"
        yield Row(label, "ms", shoal[change], "torchrun", peer[change], at_most(0.25))


def freeze(repeats: int) -> Iterator[Row]:
    """The gap when a worker freezes, against the liveness timeout."""

    def gap() -> float:
        with ShoalJob(PLAN) as job:
            job.wait_for_steps(WARM_UP_STEPS)
            return remove_worker(job, job.freeze_newest_worker)

    allowed = [1000 * (LIVENESS_TIMEOUT + 0.5)] * repeats
    gaps = [gap() for _ in range(repeats)]
    yield Row("Longest gap on a freeze", "ms", gaps, "the timeout + 0.5 s", allowed, at_most(1))


def _go_through_changes(job: ElasticJob) -> Timings:
    timings: Timings = {}
    with job:
        job.wait_for_steps(WARM_UP_STEPS)
        timings["SIGTERM"] = remove_worker(job, partial(job.signal_newest_worker, signal.SIGTERM))
        timings["step"] = ordinary_step_ms(job.wait_for_steps(ORDINARY_STEPS))
        arrival = add_worker(job)
        timings["scale-out"], timings["arrival"] = arrival.gap_ms, arrival.first_step_seconds
        if isinstance(job, ShoalJob):
            timings["scale-in"] = remove_worker(job, job.scale_in)
            add_worker(job)
        else:
            # SIGTERM is how the peers are scaled in.
            timings["scale-in"] = timings["SIGTERM"]
        timings["SIGKILL"] = remove_worker(job, partial(job.signal_newest_worker, signal.SIGKILL))
    return timings


def _cold_start() -> Timings:
    with ShoalJob(PLAN, workers=1, warm_start=False) as job:
        job.wait_for_steps(WARM_UP_STEPS)
        arrival = add_worker(job)
    return {"scale-out": arrival.gap_ms, "arrival": arrival.first_step_seconds}


def _by_name(repeats: list[Timings]) -> dict[str, list[float]]:
    return {name: [timings[name] for timings in repeats] for name in repeats[0]}
