"""Each kind of work in `programs/everyday.py`, through a join, the leader's death and a resume."""

import pytest

from shoal.common.job.status import State
from tests.acts import kill, scale, suspend
from tests.harness import python


@pytest.mark.parametrize("kind", ["weighted_sampler", "token_budget", "streams", "contrastive"])
def test_a_disturbed_run_equals_a_calm_one(lab, calm, kind):
    disturb(lab, calm, kind)


def disturb(lab, calm, kind):
    command = python("everyday.py", kind)
    trial = lab.start(command, [scale(1, 3), kill(5, 0), suspend(13)], workers=2)
    trial.wait(State.SUSPENDED)
    assert trial.trace("act", do="signal") and trial.trace("step", size=3, step=12)
    assert len(trial.pids(1)) == 1
    trial.job.folder.write_record(without_acts(trial.job.folder.read_record()))
    trial.job.resume(2)
    assert trial.result() == calm(command)["hash"]
    assert trial.sizes()[-1] == 2
    assert [entry["loss"] for entry in trial.trace("step", rank=0)][-5:] == calm(command)["losses"][
        -5:
    ]
    return trial


def without_acts(record):
    record.spec.env["ACTS"] = "[]"
    return record


def test_predictions_and_broadcasts_are_recorded(lab, calm):
    trial = disturb(lab, calm, "metrics_and_broadcasts")
    (token,) = {entry["token"] for entry in trial.trace("token")}
    assert token in trial.pids(0) and len(trial.trace("token")) == 6
    (named,) = trial.job.folder.output.glob("checkpoints/*-as-third")
    assert named.name.startswith("step-00000019-")


def test_frozen_weights_are_sent_only_if_they_differ_and_are_stored_once(lab, calm):
    trial = disturb(lab, calm, "frozen_base")
    frozen, output = 4 * 256 * (13 + 257), trial.job.folder.output
    received = [entry["bytes"] for entry in trial.trace("received")]
    assert len(received) >= 4 and max(received) < frozen / 20
    (shared,) = output.glob("checkpoints/frozen/*")
    assert shared.stat().st_size > frozen
    assert max(path.stat().st_size for path in output.glob("checkpoints/step-*/*")) < frozen / 20


LEADER_ONLY = """
import classifier, rig, torch
run = rig.join(checkpoint_every=2)
model, seen = torch.nn.Linear(1, 1), {"values": []}
run.track(model=model, seen=seen)
for step in rig.steps(torch.ones(9, 1), batch_size=1, global_batch_size=2, max_steps=6):
    for batch in step:
        step.backward(model(batch).sum())
    value = step.index if run.is_leader else None
    rig.point("sharing")
    seen["values"].append(run.broadcast(value))
rig.finish(values=seen["values"])
"""


def test_a_value_that_dies_with_its_leader_is_never_taken_for_none(lab):
    trial = lab.start(lab.script(LEADER_ONLY), [kill(3, 0, "sharing")], workers=2)
    trial.wait()
    assert trial.trace("finish", leader=True)[-1]["values"] == list(range(6))
    assert "give every replica a value" in trial.events()


@pytest.mark.parametrize("first", [0, 4], ids=["at once", "later"])
def test_samplers_that_differ_are_refused(lab, first):
    script = (
        "import rig, torch, shoal.training.data.samplers as samplers\n"
        "samplers._PROBED_BATCHES = 2\n"
        "run, order = rig.join(), list(range(12))\n"
        f"if rig.WORKER: order[{first} : {first} + 2] = reversed(order[{first} : {first} + 2])\n"
        "run.track(model=torch.nn.Linear(1, 1))\n"
        "loader = torch.utils.data.DataLoader(torch.ones(12), sampler=order)\n"
        "for step in run.steps(loader, micro_batches=2, epochs=1): list(step)\n"
    )
    message = lab.start(lab.script(script), workers=2).wait(State.FAILED).message
    assert "the samplers differ" in message and "not on the rank" in message
