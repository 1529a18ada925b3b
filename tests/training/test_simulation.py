"""A quick part of `make simulate`, and proof that it can fail."""

import pytest

from shoal.distributed.group import Group
from shoal.training.replica import manager
from tests.training.simulation import FAULTS, simulating

SEEDS = range(150)


@pytest.fixture
def simulate():
    with simulating() as simulate:
        yield simulate


def test_every_schedule_ends_with_the_undisturbed_runs_weights(simulate):
    faults = [fault for seed in SEEDS for _, _, fault in simulate(seed)[0]]
    assert all(faults.count(kind) > 20 for kind in FAULTS)


def test_a_schedule_can_be_replayed(simulate):
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def forgetting(field):
    """A quorum that is decided as if no replica had said that."""
    decide = manager.decide_quorum

    def decide_without(requests):
        for request in requests:
            setattr(request, field, False)
        return decide(requests)

    return manager, "decide_quorum", decide_without


@pytest.mark.parametrize(
    "flaw",
    [
        forgetting("is_overwritten"),
        (Group, "barrier", lambda _: None),
    ],
    ids=["a half-filled newcomer starts the job", "nobody votes"],
)
def test_a_flaw_in_the_protocol_is_found(simulate, monkeypatch, flaw):
    monkeypatch.setattr(*flaw)
    with pytest.raises(AssertionError, match=r"step \d differs|weights differ"):
        for seed in range(1000):
            simulate(seed)
