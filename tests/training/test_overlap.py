"""Work that is done ahead, on a guess, leaves the result as it is: the early exchange, and the
pre-copy for a newcomer."""

import signal
from unittest import mock

import pytest
import torch

from shoal.distributed.communicator import wants_overlap
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.plan import make_plan
from shoal.distributed.reducer import Reducer
from shoal.training.core.forecast import Forecast, Forecaster, Observation
from shoal.training.core.overlap import Overlap, _checksum, _margins
from shoal.training.state.snapshot import Snapshot
from shoal.training.state.steady import SteadyTensors
from tests.acts import expect_size, kill, scale, send
from tests.harness import python

UNFORESEEN = python("unforeseen.py")
GLOO = {"SHOAL_TRANSPORT": "gloo", "SHOAL_OVERLAP": "1"}
TABLE_BYTES = 4 << 18
CPU = torch.device("cpu")


def early_steps(trial):
    return {entry["step"] for entry in trial.trace("step") if entry["sent_early"]}


def test_two_hosts_outlast_a_death_in_the_backward_pass(lab, calm):
    command = lab.script(
        "import rig, unforeseen\n"
        "from shoal.distributed import shared_memory\n"
        "shared_memory._find_hosts = lambda reach: [[0, 2], [1, 3][: len(reach) - 2]]\n"
        "unforeseen.main()\n"
    )
    acts = [kill(6, 1, "backward"), expect_size(8, 4)]
    trial = lab.start(command, acts, workers=4, env={"SHOAL_OVERLAP": "1"})
    assert trial.result() == calm(UNFORESEEN)["hash"]
    assert len(trial.trace("act", do="signal")) == 1
    assert early_steps(trial) == set(range(1, 16))


MOVING_SHARES = """
import itertools, rig, unforeseen
from shoal.distributed.shares import Balancer
from shoal.training.replica import manager
paces, make_plan = itertools.cycle([(1.0, 4.0, 1.0), (6.0, 1.0, 2.0)]), manager.make_plan
Balancer.observe = lambda *_: next(paces)
def recorded(*arguments):
    plan = make_plan(*arguments)
    rig.record(event="plan", lengths=[len(share) for share in plan.shares])
    return plan
manager.make_plan = recorded
unforeseen.main()
"""


def test_the_shares_move_at_every_step(lab, calm):
    trial = lab.start(lab.script(MOVING_SHARES), workers=3, env=GLOO)
    assert trial.result() == calm(UNFORESEEN)["hash"]
    assert {(3, 3, 2), (4, 1, 3), (1, 5, 2)} <= {tuple(e["lengths"]) for e in trial.trace("plan")}
    assert early_steps(trial) == set(range(1, 16))


def test_a_freeze_in_the_backward_pass(lab, calm):
    acts = [send(signal.SIGSTOP, 5, 0, "backward", "both")]
    trial = lab.start(UNFORESEEN, acts, workers=3, env=GLOO, liveness_timeout=3.0)
    assert trial.result() == calm(UNFORESEEN)["hash"]
    assert trial.sizes()[:2] == [3, 2]


def test_the_others_pause_only_for_the_state_that_changes(lab, calm):
    trial = lab.start(UNFORESEEN, [scale(4, 2)], env=GLOO)
    assert trial.result() == calm(UNFORESEEN)["hash"]
    (received,) = trial.trace("received")
    assert TABLE_BYTES < received["bytes"] < 1.1 * TABLE_BYTES  # The creeping table, again.
    assert early_steps(trial) == {entry["step"] for entry in trial.trace("step", size=2)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize(
    ("edit", "is_stale"),
    [
        (lambda p: p.grad.norm(), False),
        (lambda p: p.grad.mul_(2), True),
        (lambda p: p.grad.data.mul_(2), True),
        (lambda p: p.grad.data.neg_(), True),
        (lambda p: setattr(p, "grad", p.grad * 2), True),
        (lambda p: setattr(p, "grad", None), True),
    ],
)
@pytest.mark.parametrize("checksum", [_checksum, _margins], ids=["cpu", "accelerator"])
def test_a_framework_may_change_a_gradient_that_was_sent(
    monkeypatch, dtype, edit, is_stale, checksum
):
    monkeypatch.setattr("shoal.training.core.overlap._checksum", checksum)
    parameter = torch.ones(2, 255, dtype=dtype, requires_grad=True)
    reducer = Reducer(make_plan(2, (1.0, 1.0)), 0, Layout([parameter], CPU), BufferPool(CPU))
    overlap = Overlap(mock.Mock(device=CPU), reducer, Forecast(b"\1", [0]), 0)
    row = torch.linspace(1, 2, 255).to(dtype)
    parameter.grad = torch.stack([row, -row])  # As under a softmax of two classes.
    overlap.on_addition({}, True, 0, 1)
    edit(parameter)
    overlap.check()
    assert bool(overlap.stale) == is_stale


def test_a_forecast_is_wrong_once_and_then_waits():
    forecaster, kind = Forecaster(), (0, 0)

    def after(counts, stale=()):
        seen = Observation(bytes(counts), [2, 0, 1], list(stale))
        if revised := forecaster.revise(kind, [seen], b"\1\1\1"):
            forecaster.forecasts[kind] = revised
        return list(forecaster.forecasts[kind].counts)

    assert after([1, 1, 1]) == [1, 1, 1]
    assert forecaster.forecasts[kind].order == [2, 0, 1]
    assert after([2, 0, 1], stale=[0, 2]) == [2, 0, 0]
    assert [after([1, 1, 1]) for _ in range(8)] == [[2, 0, 0]] * 7 + [[1, 1, 0]]


def test_a_survey_keeps_no_tensor_alive():
    state, steady = {name: torch.arange(6.0).view(2, 3).t()[1:] for name in "abcd"}, SteadyTensors()
    for _ in range(2):
        state["a"].add_(0)
        state["b"].data.add_(1)
        steady.survey(Snapshot.of({"state": state}, {}))
    del state["c"]
    assert [(name, t.tolist()) for name, t in steady.live()] == [("state.d", state["d"].tolist())]


@pytest.mark.parametrize(("choice", "expected"), [("auto", [False, True]), ("1", [True, True])])
def test_by_default_only_a_network_is_worth_hiding(monkeypatch, choice, expected):
    monkeypatch.setenv("SHOAL_OVERLAP", choice)
    assert [wants_overlap(CPU, crosses_hosts=crosses) for crosses in (False, True)] == expected
