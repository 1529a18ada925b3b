"""A loss of workers raises no replica's device memory above what the job stated at its start."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shoal
from shoal.common.job.spec import Conventions
from shoal.distributed import allowance, devices, tree
from shoal.distributed.allowance import Allowance, most_sums
from tests.acts import kill
from tests.harness import ON_GPU, python

ACCUMULATING = python("accumulating.py")
CPU = torch.device("cpu")


@pytest.mark.skipif(ON_GPU, reason="it counts the CPU's tensors")
def test_survivors_stay_within_the_stated_bound_and_keep_the_batch_in_hand(lab):
    free = lab.start(ACCUMULATING)
    env = {"SHOAL_TRANSPORT": "gloo", "SHOAL_OVERLAP": "1", "SHOAL_SUM_MEMORY": "150Ki"}
    acts = [kill(2, 2, "exchange", "both"), kill(4, 1, whom="both")]
    acts.append({"do": "meet", "at": "compute", "step": 4, "rank": 0})
    no_replacements = Conventions(cool_down=(999, 999))
    trial = lab.start(ACCUMULATING, acts, workers=3, env=env, conventions=no_replacements)
    assert trial.result() == free.result()
    assert trial.events().count("partial sums take at most 144 KiB") == 1
    assert "(2 x the gradient)" in trial.events()
    peaks = [max(entry["held"] for entry in job.trace("compute")) for job in (free, trial)]
    assert peaks == [5, 2]
    alone = [entry["first"] for entry in trial.trace("compute", step=4, rank=0)]
    assert len(alone) == len(set(alone)) == 16


@pytest.mark.parametrize("count", [*range(1, 20), 32, 43])
def test_the_bound_holds_wherever_a_share_begins(count):
    for replicas in range(1, count + 2):
        longest = -(-count // max(replicas, 2))
        shares = [range(start, min(start + longest, count)) for start in range(count)]
        shares += [share[:-1] for share in shares] + [range(count)] * (replicas == 1)
        covers = filter(None, (tree.cover((0, count), share) for share in shares))
        most = max(len(c) + max(int(math.log2(b - a)) for a, b in c) for c in covers)
        assert most <= most_sums(count, replicas) <= most + 3


def test_a_device_gives_only_part_of_what_it_has_never_used(monkeypatch):
    spare = [1000]
    monkeypatch.setattr(devices, "capacity", lambda _: 8000)
    monkeypatch.setattr(devices, "headroom", lambda _: spare[0])
    bound = Allowance(CPU)
    assert "(7 x the gradient)" in bound.settle(64, 1, 256)
    assert (bound.settle(64, 1, 256), bound.room(1, 256)) == ("", 1)
    spare[0] = 600  # The optimizer and the activations have taken the rest.
    assert [bound.room(7, 256) for _ in range(3)] == [2, 2, 2]


def test_a_limit_that_is_no_size_is_refused(rejoining, monkeypatch):
    monkeypatch.setenv(allowance.VARIABLE, "half")
    with pytest.raises(shoal.ShoalError, match="SHOAL_SUM_MEMORY: 'half' is not a size"):
        shoal.join()


class Reads(TorchDispatchMode):
    """Counts the operations for which a host would have to wait for its device."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in operation.tags
        return operation(*args, **kwargs or {})


def test_nothing_waits_for_the_device_between_micro_batches(run):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)).to(run.device)
    run.track(model=model)
    for step in run.steps(torch.randn(16, 3), batch_size=2, global_batch_size=8, max_steps=3):
        counts = []
        with Reads() as reads:
            for batch in step:
                step.backward(loss := model(batch.to(run.device)).square().mean())
                step.add(loss=loss)
                counts.append(reads.count)
        assert all(itertools.starmap(int.__eq__, itertools.pairwise(counts)))
        assert reads.count > counts[-1]
