"""Samples per second of two undisturbed replicas."""

from collections.abc import Iterator

from benchmarks.jobs.peers import DdpJob, NoExchangeJob, TorchftJob, TunedDdpJob
from benchmarks.jobs.shoal_job import HorovodJob, ShoalJob
from benchmarks.measures.interleave import take_turns
from benchmarks.plan import Plan, Turns
from benchmarks.report import Row, at_least

UNIT = "samples/s"
TUNED = "DDP, malloc tuned"


def mlp(repeats: int) -> Iterator[Row]:
    """Exchange-heavy throughput over shared memory and gloo, and the limit with no exchange."""
    for plan in _exchange_heavy(repeats):
        ours = [ShoalJob(plan), ShoalJob(plan, gloo=True)]
        peers = [DdpJob(plan), TunedDdpJob(plan), NoExchangeJob(plan), TorchftJob(plan)]
        shared, gloo, ddp, tuned, limit, torchft = take_turns([*ours, *peers], repeats)
        label = f"10M MLP, V = {plan.micro_batches}"
        for transport, shoal, target in (("shared memory", shared, 1.15), ("gloo", gloo, 0.95)):
            yield Row(f"{label}, {transport}", UNIT, shoal, "DDP", ddp, at_least(target))
            yield Row(f"{label}, {transport}", UNIT, shoal, TUNED, tuned)
        yield Row(f"{label}, no exchange", UNIT, limit, TUNED, tuned)
        yield Row(f"{label}, torchft", UNIT, torchft, "DDP", ddp)


def horovod(repeats: int) -> Iterator[Row]:
    """Horovod's DistributedOptimizer, as Shoal provides it."""
    cnn = Plan("cnn", 32, 2, Turns(warm_up=5, steps=60, count=repeats))
    for label, plan in (("10M MLP", _exchange_heavy(repeats)[0]), ("MNIST CNN", cnn)):
        jobs = [HorovodJob(plan), HorovodJob(plan, gloo=True), DdpJob(plan)]
        shared, gloo, ddp = take_turns(jobs, repeats)
        for transport, ours in (("shared memory", shared), ("gloo", gloo)):
            row = f"DistributedOptimizer, {label}, V = 2, {transport}"
            yield Row(row, UNIT, ours, "DDP", ddp, at_least(0.95))


def cnn(repeats: int) -> Iterator[Row]:
    """Compute-heavy throughput: the MNIST CNN."""
    plan = Plan("cnn", 32, 8, Turns(warm_up=5, steps=20, count=repeats))
    yield from _against_ddp("MNIST CNN, V = 8", plan, repeats, target=0.98)


def gpt2(repeats: int) -> Iterator[Row]:
    """Compute-heavy throughput: distilgpt2."""
    plan = Plan("distilgpt2", 2, 4, Turns(warm_up=1, steps=2, count=repeats))
    yield from _against_ddp("distilgpt2, V = 4", plan, repeats, target=0.98)


def straggler(repeats: int) -> Iterator[Row]:
    """Throughput when one replica takes three times as long over each micro-batch."""
    # The long warm-up lets Shoal learn the replicas' speeds.
    plan = Plan("mlp-1m", 80, 8, Turns(warm_up=20, steps=12, count=repeats), slowdown=3)
    yield from _against_ddp(
        "1M MLP, V = 8, one replica slowed threefold", plan, repeats, target=1.6
    )


def _exchange_heavy(repeats: int) -> list[Plan]:
    return [
        Plan("mlp-10m", 32, 2, Turns(warm_up=3, steps=12, count=repeats)),
        Plan("mlp-10m", 32, 8, Turns(warm_up=3, steps=6, count=repeats)),
    ]


def _against_ddp(label: str, plan: Plan, repeats: int, target: float) -> Iterator[Row]:
    shoal, ddp, tuned = take_turns([ShoalJob(plan), DdpJob(plan), TunedDdpJob(plan)], repeats)
    yield Row(label, UNIT, shoal, "DDP", ddp, at_least(target))
    yield Row(label, UNIT, shoal, TUNED, tuned)
