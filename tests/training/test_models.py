"""Each kind of model and loop in `programs/zoo.py`: a disturbed run equals a calm one."""

import pytest

from tests.acts import kill, scale
from tests.harness import python, transport_for

DISTURBANCES = [scale(1, 3), kill(9, 0), scale(16, 2)]


@pytest.mark.parametrize(
    "kind",
    [
        "compiled",
        "nested_batches",
        "tied_weights_and_token_loss",
        "frozen_then_thawed",
        "unused_parameters",
        "sparse_embeddings",
        "mixed_dtypes",
        "channels_last",
        "bf16_autocast",
        "grad_scaler",
        "ema_and_plateau",
        "gan",
        "warm_up_then_fine_tune",
        "a_call_per_step",
        "evaluation",
        "early_stopping",
        "stream",
        "hidden_state",
    ],
)
def test_a_disturbed_run_equals_a_calm_one(lab, calm, kind):
    check_kind(lab, calm, kind)


def check_kind(lab, calm, kind):
    command = python("zoo.py", kind)
    expected = calm(command)["hash"]
    trial = lab.start(command, DISTURBANCES, workers=2)
    assert trial.result() == expected
    assert {entry["hash"] for entry in trial.trace("finish")} == {expected}
    assert trial.trace("act", do="signal")
    assert trial.trace("step", size=3, step=8)
    assert trial.trace("step", size=3, step=15), "the killed leader's replacement joined"
    assert trial.sizes()[-1] == 2
    assert len(trial.pids(1)) == 1


@pytest.mark.parametrize("kind", ["unused_parameters", "mixed_dtypes", "gan"])
def test_over_gloo(lab, calm, kind):
    command = python("zoo.py", kind)
    trial = lab.start(command, DISTURBANCES, workers=2, env=(env := {"SHOAL_TRANSPORT": "gloo"}))
    assert trial.result() == calm(command)["hash"]
    assert trial.transports() == {transport_for(env)}


def test_evaluation_survives_a_death(lab, calm):
    command = python("zoo.py", "evaluation")
    trial = lab.start(command, [kill(6, 0, "evaluate"), kill(19, 1, "evaluate")], workers=3)
    assert trial.result() == calm(command)["hash"]
    assert len(trial.trace("act", do="signal")) == 2
