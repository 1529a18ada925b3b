"""What a new generation's members settle, case by case."""

import pytest
from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.training.replica.quorum import Claim, Outcome, rule
from shoal.training.state.progress import Progress

AT_CALL_1 = Progress(history=[None])
HOLDER = Claim(True, 7, False, True, 1, False, False, {"seed": "0"}, "cpu", AT_CALL_1)
MID_STEP = replace(HOLDER, between_steps=False)
NEWCOMER = replace(HOLDER, holds_state=False, round=0)


def test_a_round_that_nobody_committed_is_done_again():
    assert rule([replace(MID_STEP, prepared=True)] * 2).round == 7


def test_a_round_that_somebody_committed_is_committed_by_all():
    ruling = rule([replace(MID_STEP, prepared=True), replace(HOLDER, round=8)])
    assert (ruling.outcome, ruling.round, ruling.between_steps) == (Outcome.TRAIN, 8, False)


def test_a_holder_that_missed_a_round_must_start_again():
    ruling = rule([MID_STEP, replace(HOLDER, round=8)])
    assert (ruling.outcome, ruling.obsolete) == (Outcome.DISBAND, [0])


def test_state_is_handed_over_only_between_steps():
    assert rule([HOLDER, HOLDER, NEWCOMER]).newcomers == [2]
    assert rule([HOLDER, MID_STEP, NEWCOMER]).outcome is Outcome.DISBAND


def test_a_newcomer_catches_up_on_its_own_time_once():
    behind = replace(NEWCOMER, call=0)
    first = rule([HOLDER, replace(behind, wants_briefing=True)])
    assert (first.outcome, first.progress) == (Outcome.DISBAND, AT_CALL_1)
    assert rule([HOLDER, behind]).outcome is Outcome.CATCH_UP


def test_a_newcomer_that_is_past_the_checkpoint_must_start_again():
    assert rule([NEWCOMER, replace(NEWCOMER, call=2)]).obsolete == [1]


def test_an_unlike_newcomer_is_refused_but_unlike_founders_fail():
    unlike = replace(NEWCOMER, signature={"seed": "1"})
    assert rule([HOLDER, NEWCOMER, unlike]).refusals == {2: "seed is 1 here, but 0 on the leader"}
    with pytest.raises(ShoalError, match="seed is 1 on rank 1"):
        rule([NEWCOMER, unlike])
