"""What it costs to have replicas check each other."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

from benchmarks import steplog
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import interleave
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_least, at_most

EVERY = 100


def measure(repeats: int) -> Iterator[Row]:
    """The cost of verify_every=100, with four micro-batches to a replica."""
    # Each turn times `EVERY` steps, of which one is checked.
    turns = Turns(warm_up=10, steps=EVERY + 1, count=repeats)
    plan = Plan("mlp-1m", 80, 8, turns)
    with ShoalJob(replace(plan, verify_every=EVERY)) as checked, ShoalJob(plan) as plain:
        ours, theirs = interleave([checked.take_turn, plain.take_turn], repeats)
        steps = checked.timeline()[turns.warm_up :]
    label = f"1M MLP, V = 8, verify_every={EVERY}"
    yield Row(label, "samples/s", ours, "Without it", theirs, at_least(0.99))

    # Two jobs differ by more than 1% on most machines. The steps of one job show the cost finely.
    whole, unchecked = [], []
    for first in range(0, len(steps), turns.steps):
        turn = steps[first : first + turns.steps]
        gaps = list(zip(turn[1:], steplog.gaps_ms(turn), strict=True))
        whole.append(mean(gap for _, gap in gaps))
        unchecked.append(mean(gap for step, gap in gaps if step.number % EVERY))
    yield Row(f"{label}, mean step", "ms", whole, "Its unchecked steps", unchecked, at_most(1.01))
    costs = [100 * (ours / theirs - 1) for ours, theirs in zip(whole, unchecked, strict=True)]
    yield Row(f"{label}, cost", "%", costs)
