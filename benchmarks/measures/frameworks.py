"""Trainer and Lightning on their adapters, beside the same scripts under their own DDP."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.jobs.peers import DdpJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import take_turns
from benchmarks.measures.memory import peaks_mib
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_least

ACCUMULATION = 16
WORKLOADS = {
    "SFTTrainer, LoRA on distilgpt2": (Plan("distilgpt2", 2, 4), 4),
    "Trainer, a MiniLM classifier": (Plan("minilm", 8, 4), 4),
    "Lightning, the MNIST CNN": (Plan("cnn", 64, 4), 30),
}
"""With the steps in a turn."""


class AdaptedJob(ShoalJob):
    _program = "with_framework"


class StockJob(DdpJob):
    _program = "with_framework"


def speed(repeats: int) -> Iterator[Row]:
    """Throughput of Trainer and Lightning, beside their own DDP."""
    for label, (plan, steps) in WORKLOADS.items():
        plan = replace(plan, turns=Turns(warm_up=3, steps=steps, count=repeats))
        ours, stock = take_turns([AdaptedJob(plan), StockJob(plan)], repeats)
        yield Row(f"{label}, V = 4", "samples/s", ours, "Its own DDP", stock, at_least(0.97))


def memory(repeats: int) -> Iterator[Row]:
    """Their peak memory at an accumulation of 16."""
    for label, (plan, _) in WORKLOADS.items():
        plan = replace(plan, micro_batches=2 * ACCUMULATION, turns=Turns(1, 2, count=repeats))
        peaks = []
        for job in (AdaptedJob(plan, warm_start=False), StockJob(plan)):
            with job:  # One at a time, or they would share their libraries' pages.
                peaks.append([max(peaks_mib(job).values()) for _ in range(repeats)])
        row = f"Peak PSS of a replica, {label}, accumulating {ACCUMULATION}"
        yield Row(row, "MiB", peaks[0], "Its own DDP", peaks[1])
