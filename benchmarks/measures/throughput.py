"""Samples per second of two undisturbed replicas."""

from collections.abc import Iterator

from benchmarks.jobs.peers import DdpJob, NoExchangeJob, TorchftJob
from benchmarks.jobs.shoal_job import ShoalJob
from benchmarks.measures.interleave import take_turns
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_least

UNIT = "samples/s"


def mlp(repeats: int) -> Iterator[Row]:
    """Exchange-heavy throughput over shared memory, and the limit with no exchange."""
    for plan in _exchange_heavy(repeats):
        jobs = [ShoalJob(plan), DdpJob(plan), NoExchangeJob(plan), TorchftJob(plan)]
        shoal, ddp, limit, torchft = take_turns(jobs, repeats)
        label = f"10M MLP, V = {plan.micro_batches}"
        yield Row(f"{label}, shared memory", UNIT, shoal, "DDP", ddp, at_least(1.15))
        yield Row(f"{label}, no exchange", UNIT, limit, "DDP", ddp)
        yield Row(f"{label}, torchft", UNIT, torchft, "DDP", ddp)


def gloo(repeats: int) -> Iterator[Row]:
    """Exchange-heavy throughput over gloo."""
    for plan in _exchange_heavy(repeats):
        shoal, ddp = take_turns([ShoalJob(plan, gloo=True), DdpJob(plan)], repeats)
        label = f"10M MLP, V = {plan.micro_batches}, gloo"
        yield Row(label, UNIT, shoal, "DDP", ddp, at_least(0.95))


def cnn(repeats: int) -> Iterator[Row]:
    """Compute-heavy throughput: the MNIST CNN."""
    plan = Plan("cnn", 32, 8, Turns(warm_up=5, steps=20, count=repeats))
    yield _against_ddp("MNIST CNN, V = 8", plan, repeats, target=0.98)


def gpt2(repeats: int) -> Iterator[Row]:
    """Compute-heavy throughput: distilgpt2."""
    plan = Plan("distilgpt2", 2, 4, Turns(warm_up=1, steps=2, count=repeats))
    yield _against_ddp("distilgpt2, V = 4", plan, repeats, target=0.98)


def straggler(repeats: int) -> Iterator[Row]:
    """Throughput when one replica takes three times as long over each micro-batch."""
    # The long warm-up lets Shoal learn the replicas' speeds.
    plan = Plan("mlp-1m", 80, 8, Turns(warm_up=20, steps=12, count=repeats), slowdown=3)
    yield _against_ddp("1M MLP, V = 8, one replica slowed threefold", plan, repeats, target=1.6)


def _exchange_heavy(repeats: int) -> list[Plan]:
    return [
        Plan("mlp-10m", 32, 2, Turns(warm_up=3, steps=12, count=repeats)),
        Plan("mlp-10m", 32, 8, Turns(warm_up=3, steps=6, count=repeats)),
    ]


def _against_ddp(label: str, plan: Plan, repeats: int, target: float) -> Row:
    shoal, ddp = take_turns([ShoalJob(plan), DdpJob(plan)], repeats)
    return Row(label, UNIT, shoal, "DDP", ddp, at_least(target))
