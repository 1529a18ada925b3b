"""What a new generation's members settle, case by case."""

import pytest
from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.training.replica.quorum import Outcome, QuorumRequest, decide_quorum
from shoal.training.state.progress import Progress

AT_CALL_1 = Progress(history=[None])
HOLDER = QuorumRequest(True, 7, False, True, 1, False, False, {"seed": "0"}, "cpu", AT_CALL_1)
MID_STEP = replace(HOLDER, between_steps=False)
NEWCOMER = replace(HOLDER, holds_state=False, round=0)


def test_a_round_that_nobody_committed_is_done_again():
    assert decide_quorum([replace(MID_STEP, prepared=True)] * 2).round == 7


def test_a_round_that_somebody_committed_is_committed_by_all():
    quorum = decide_quorum([replace(MID_STEP, prepared=True), replace(HOLDER, round=8)])
    assert (quorum.outcome, quorum.round, quorum.between_steps) == (Outcome.TRAIN, 8, False)


def test_a_holder_that_missed_a_round_must_start_again():
    quorum = decide_quorum([MID_STEP, replace(HOLDER, round=8)])
    assert (quorum.outcome, quorum.obsolete) == (Outcome.DISBAND, [0])


def test_state_is_handed_over_only_between_steps():
    assert decide_quorum([HOLDER, HOLDER, NEWCOMER]).newcomers == [2]
    assert decide_quorum([HOLDER, MID_STEP, NEWCOMER]).outcome is Outcome.DISBAND


def test_a_newcomer_catches_up_on_its_own_time_once():
    behind = replace(NEWCOMER, call=0)
    first = decide_quorum([HOLDER, replace(behind, needs_progress=True)])
    assert (first.outcome, first.progress) == (Outcome.DISBAND, AT_CALL_1)
    assert decide_quorum([HOLDER, behind]).outcome is Outcome.CATCH_UP


def test_a_newcomer_that_is_past_the_checkpoint_must_start_again():
    assert decide_quorum([NEWCOMER, replace(NEWCOMER, call=2)]).obsolete == [1]


def test_an_unlike_newcomer_is_refused_but_unlike_founders_fail():
    unlike = replace(NEWCOMER, signature={"seed": "1"})
    assert decide_quorum([HOLDER, NEWCOMER, unlike]).refusals == {
        2: "seed is 1 here, but 0 on the leader"
    }
    with pytest.raises(ShoalError, match="seed is 1 on rank 1"):
        decide_quorum([NEWCOMER, unlike])
