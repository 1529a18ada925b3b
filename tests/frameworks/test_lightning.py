import csv
import json
import re
import sys

import pytest

from shoal.common.job.status import State
from tests.acts import scale
from tests.frameworks.conftest import metrics_of, resume
from tests.harness import EXAMPLES, python, shoal

COMMAND = python("with_lightning.py")


def given(**options):
    return {"OPTIONS": json.dumps(options)}


def rows_of(trial, name):
    (path,) = (trial.scratch / "saved").glob("lightning_logs/*/metrics.csv")
    with path.open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def saved_by(trial):
    folder = trial.scratch / "saved"
    return {path.relative_to(folder) for path in folder.rglob("*") if "tfevents" not in path.name}


def test_a_classifier_has_one_result(disturb, monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "gloo")
    monkeypatch.setenv("SHOAL_OVERLAP", "1")
    calm, trial = disturb(COMMAND)
    assert any(entry["sent_early"] for entry in trial.trace("step"))
    facts = trial.trace("finish")[-1]["facts"]
    assert facts["position"] == [20, 4]
    assert (facts["last"]["seen"], facts["last"]["losses"], len(facts["predictions"])) == (
        22,
        28,
        22,
    )
    assert saved_by(trial) == saved_by(calm)
    for name in ("val_loss", "accuracy_epoch", "train_loss_epoch", "correlation"):
        assert rows_of(trial, name) == rows_of(calm, name)
    assert sum("val_loss" in line for line in metrics_of(trial)) == 4
    assert (trial.scratch / "prepared").read_text().count("fit") == 2  # Once more on resuming.
    assert trial.status().global_batch == "24 = 4 per device x 2 accumulated x 3 virtual devices"


def test_hooks_that_read_batches_an_average_and_a_scaler(lab, disturb, monkeypatch):
    options = given(extras=True, max_epochs=3, val_check_interval=5, limit_train_batches=9)
    monkeypatch.setenv("OPTIONS", options["OPTIONS"])
    _, trial = disturb(COMMAND)
    assert "every replica computes all test batches, since each batch sets worst" in trial.events()


def test_the_figures_are_those_of_stock_lightning(lab):
    """On one device, with the whole global batch accumulated. BatchNorm's running statistics are
    DDP's here, so what depends on those is compared below."""
    trial = lab.start(COMMAND, env=given(plain=True, max_epochs=3), workers=2)
    env = given(plain=True, max_epochs=3, accumulate_grad_batches=6) | {"STOCK": "1"}
    stock = lab.start(COMMAND, env=env)
    trial.wait(), stock.wait()
    for name in ("train_loss_epoch", "accuracy_epoch", "mean_loss", "losses", "labels", "seen"):
        assert rows_of(trial, name) == pytest.approx(rows_of(stock, name), rel=1e-4)
        assert len(rows_of(trial, name)) == 3


def test_one_device_is_stock_lightning(lab):
    options = {"plain": True, "max_epochs": 2, "accumulate_grad_batches": 1, "virtual_devices": 1}
    trial = lab.start(COMMAND, env=given(**options), workers=2)
    stock = lab.start(COMMAND, env=given(**options) | {"STOCK": "1"})
    trial.wait(), stock.wait()
    ours, theirs = (job.trace("finish", leader=True)[-1]["facts"] for job in (trial, stock))
    assert ours["last"] == pytest.approx(theirs["last"], rel=1e-3)
    assert ours["test"] == [pytest.approx(result, rel=1e-3) for result in theirs["test"]]
    for name in ("position", "best", "predictions"):
        assert ours[name] == theirs[name]


@pytest.mark.parametrize("step", [6, 12])
def test_a_checkpoint_of_lightning_goes_on_with_the_same_bits(lab, finish, step):
    options = {"plain": True, "max_epochs": 4}
    first = lab.start(COMMAND, env=given(**options))
    first.wait()
    (path,) = first.scratch.rglob(f"step={step}.ckpt")
    resumed = lab.start(COMMAND, [scale(step, 2)], given(**options, start_from=str(path)))
    resumed.wait()
    ours, theirs = (job.trace("finish", leader=True)[-1]["facts"] for job in (resumed, first))
    assert (ours["weights"], ours["position"]) == (theirs["weights"], theirs["position"])
    assert min(entry["step"] for entry in resumed.trace("step")) == step


def test_a_copy_of_the_weights_from_before_the_checkpoint_is_refused(lab):
    first = lab.start(COMMAND, env=given(plain=True, max_epochs=1, anchors=True))
    first.wait()
    (path,) = first.scratch.rglob("step=3.ckpt")
    resumed = lab.start(COMMAND, env=given(plain=True, anchors=True, start_from=str(path)))
    assert "Classifier.anchor copies the weights" in resumed.wait(State.FAILED).message


def test_a_job_resumes_between_fit_and_test(lab, finish):
    env = given(max_epochs=2)
    trial = lab.start(COMMAND, [{"do": "suspend", "at": "trained", "rank": 0}], env)
    calm = finish(COMMAND, env=env)
    resume(trial)
    assert trial.result() == calm["hash"]
    ours = trial.trace("finish", leader=True)[-1]["facts"]
    assert ours | {"weights": None} == calm["facts"] | {"weights": None}  # It has skipped `fit`.


def test_devices_as_a_number_are_the_virtual_ones(lab):
    trial = lab.start(
        COMMAND, env=given(virtual_devices=None, devices=2, num_nodes=2, max_steps=5), workers=2
    )
    assert trial.wait().global_batch.endswith("x 4 virtual devices")


def test_a_larger_job_must_name_its_devices(lab):
    trial = lab.start(COMMAND, env=given(virtual_devices=None), workers=2)
    message = trial.wait(State.FAILED).message
    assert "(virtual_devices=2) trains as torchrun would here, with a global batch of 16" in message


def test_the_example(lab):
    trial = lab.start(
        [sys.executable, str(EXAMPLES / "lightning_classifier.py"), "out", "--epochs=1"]
    )
    assert trial.wait().step == 42
    assert float(re.search(r"accuracy ([\d.]+), weights", trial.log())[1]) > 0.4


@pytest.mark.long
def test_its_replicas_check_each_other_and_a_rerun_leaves_its_checkpoints_alone(lab):
    options = {"extras": True, "max_epochs": 2}
    trial = lab.start(COMMAND, env=given(**options, verify_every=1), workers=3)
    calm = lab.start(COMMAND, env=given(**options))
    assert trial.result() == calm.result()
    assert len(trial.trace("check")) >= 3 * trial.status().step
    for name in ("val_loss", "accuracy_epoch", "train_loss_epoch"):
        assert rows_of(trial, name) == rows_of(calm, name)
    saved = list(trial.scratch.rglob("*.ckpt"))
    written = [path.stat().st_mtime_ns for path in saved]
    verified = shoal("verify", trial.name, "--from", 0)
    assert "is reproduced bit for bit" in verified.stdout, verified
    assert saved and [path.stat().st_mtime_ns for path in trial.scratch.rglob("*.ckpt")] == written
