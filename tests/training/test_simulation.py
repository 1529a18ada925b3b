"""A quick part of `make simulate`, and proof that it can fail."""

import pytest

from shoal.distributed.communicator import Communicator
from shoal.distributed.group import Group
from shoal.errors import ShoalError
from shoal.training.core import checked_pass
from shoal.training.core.overlap import Overlap
from shoal.training.replica import precopy, quorum
from tests.training.simulation import EVICTION, FAULTS, simulating

SEEDS = range(150)


@pytest.fixture
def simulate():
    with simulating() as simulate:
        yield simulate


def test_every_schedule_ends_with_the_undisturbed_runs_weights(simulate):
    faults = [fault for seed in SEEDS for _, _, fault in simulate(seed)[0]]
    assert all(faults.count(kind) > 20 for kind in FAULTS)
    assert faults.count(EVICTION) > 3


def test_so_does_every_schedule_of_replicas_that_are_several_processes(simulate):
    faults = [fault for seed in range(20) for _, _, fault in simulate(seed, 2 + seed // 16)[0]]
    assert set(faults) == set(FAULTS)


@pytest.mark.parametrize(("seed", "shards"), [(1735, 2), (2023, 3)])
def test_a_replica_whose_writers_lose_each_other_is_replaced(simulate, seed, shards):
    assert "cut" in [fault for _, _, fault in simulate(seed, shards)[0]]


@pytest.mark.parametrize(("seed", "cause"), [(31723, "death"), (58497, "cut")])
def test_a_shards_late_file_does_not_make_a_failed_save_look_damaged(simulate, seed, cause):
    assert cause in [fault for _, _, fault in simulate(seed, 3)[0]]


def test_a_schedule_can_be_replayed(simulate):
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def forgetting(field):
    """A quorum that is decided as if no replica had said that."""
    decide = quorum.decide_quorum

    def decide_without(requests):
        for request in requests:
            setattr(request, field, False)
        return decide(requests)

    return quorum, "decide_quorum", decide_without


def without_a_barrier(self, will_write, finish=Communicator.finish_early):
    finish(self, will_write=False)


FLAWS = {
    "a half-filled newcomer starts the job": (forgetting("is_overwritten"), 210),
    "nobody votes": ((Group, "barrier", lambda _: None), 0),
    "a stale gradient is kept": ((Overlap, "check", lambda _: None), 0),
    "a total is scaled while it is read": ((Communicator, "finish_early", without_a_barrier), 20),
    "a pre-copy is trusted": ((precopy, "_digest", lambda *_: 0), 60),
    "a check compares nothing": ((checked_pass, "_digest", lambda _: ""), 5),
}
"""Each with a seed from which the search is short."""


@pytest.mark.parametrize(("flaw", "first"), FLAWS.values(), ids=FLAWS)
def test_a_flaw_in_the_protocol_is_found(simulate, monkeypatch, flaw, first):
    monkeypatch.setattr(*flaw)
    with pytest.raises((AssertionError, ShoalError), match=r"differ"):
        for seed in range(first, first + 1000):
            simulate(seed)
