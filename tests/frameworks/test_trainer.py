import json
import os
import re
import sys
import zipfile

import pytest

from shoal.common.job.status import State
from tests.acts import kill, scale
from tests.frameworks.conftest import metrics_of, resume
from tests.harness import EXAMPLES, PROGRAMS, python, shoal

PLAIN = {"dropout": 0.0}
needs_a_model = pytest.mark.skipif(
    "PRETRAINED" not in os.environ, reason="make test-pretrained names the model"
)


def adapted(kind, devices=3):
    flag = ["--virtual-devices", str(devices)] if devices else []
    return [
        sys.executable,
        "-m",
        "shoal.transformers",
        *flag,
        str(PROGRAMS / "with_trainer.py"),
        kind,
    ]


def given(**options):
    return {"OPTIONS": json.dumps(options)}


def column(record, name):
    return [entry[name] for entry in record["facts"]["history"] if name in entry]


def test_sft_with_lora_has_one_result(disturb):
    _, trial = disturb(adapted("sft"))
    product = "12 = 2 per device x 2 accumulated x 3 virtual devices"
    assert f"GLOBAL BATCH: {product}" in shoal("get", trial.name).stdout
    assert trial.events().count(f"the global batch is {product}") == 1
    assert trial.status().total_steps == trial.status().step == 14
    assert "14/14" in trial.log() and "checkpoint-14" in trial.log()
    assert all("mean_token_accuracy" in line for line in metrics_of(trial) if "loss" in line)


def test_a_classifier_stops_early_and_loads_its_best(disturb):
    calm, trial = disturb(adapted("classifier"))
    facts, saved = trial.trace("finish")[-1]["facts"], trial.scratch / "saved"
    assert trial.status().step == 18 and facts["held_out"]["eval_samples"] == 13
    best = [e for e in facts["history"] if e["step"] == facts["best"] and "eval_loss" in e]
    assert facts["held_out"]["eval_loss"] == best[0]["eval_loss"]
    assert set((saved / "diary").read_text().split()) == set(map(str, range(1, 19)))
    assert {p.name for p in saved.iterdir()} == {p.name for p in (calm.scratch / "saved").iterdir()}
    (run,) = (saved / "runs").iterdir()
    assert sum(path.read_bytes().count(b"train/loss") for path in run.iterdir()) == 18


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dpo", {"precompute_ref_log_probs": True}),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2, "bf16": True}),
        ("own_loss", {"max_steps": 8, "save_total_limit": None, "activation_checkpointing": True}),
        ("streamed_translation", {"dataloader_num_workers": 2}),
    ],
)
def test_subclasses_keep_their_result(lab, finish, kind, options):
    acts = [scale(1, 3), kill(4, 0), kill(5, 0, at="writing")]
    trial = lab.start(adapted(kind), acts, given(**options), workers=2)
    calm = finish(adapted(kind), env=given(**options))
    assert trial.result() == calm["hash"]
    assert trial.trace("finish", leader=True)[-1]["facts"] == calm["facts"]
    assert len(trial.trace("act", do="signal")) == 2
    assert zipfile.is_zipfile(trial.scratch / "saved/checkpoint-6/optimizer.pt")


@pytest.mark.parametrize("kind", ["sft", "classifier", "own_loss"])
def test_the_losses_are_those_of_stock_trainer(lab, finish, kind):
    """On one device, with the whole global batch accumulated. The shuffles are the same too."""
    trial = lab.start(adapted(kind), env=given(**PLAIN, max_steps=9), workers=2)
    options = given(**PLAIN, max_steps=9, gradient_accumulation_steps=6) | {"STOCK": "1"}
    stock = finish(python("with_trainer.py", kind), env=options)
    trial.wait()
    ours = trial.trace("finish", leader=True)[-1]
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "num_tokens", "entropy"):
        assert column(ours, name) == pytest.approx(column(stock, name), rel=1e-4, nan_ok=True)
    assert len(column(ours, "loss")) == 9
    assert ours["facts"]["train"]["total_flos"] == stock["facts"]["train"]["total_flos"]


def test_checkpoints_pass_to_and_from_stock_trainer(lab, finish):
    options = PLAIN | {"save_total_limit": None}
    first = lab.start(adapted("sft"), env=given(**options))
    whole = first.result()
    options["start_from"] = str(first.scratch / "saved/checkpoint-9")
    resumed = lab.start(adapted("sft"), [scale(10, 3)], given(**options), workers=2)
    env = given(**options, gradient_accumulation_steps=6) | {"STOCK": "1"}
    stock = finish(python("with_trainer.py", "sft"), env=env)
    assert column(stock, "loss") == pytest.approx(
        column(first.trace("finish")[0], "loss"), rel=1e-4
    )
    assert resumed.result() == whole
    assert min(entry["step"] for entry in resumed.trace("step")) == 9


def test_an_ending_outlasts_its_leader_and_a_suspension(lab, finish):
    env = given(max_steps=4, eval_steps=1, save_steps=1)
    acts = [kill(None, 0, at="trained"), {"do": "suspend", "at": "saved", "rank": 0}]
    trial = lab.start(adapted("classifier"), acts, env, workers=2)
    calm = finish(adapted("classifier"), env=env)
    resume(trial)
    assert trial.result() == calm["hash"]
    assert trial.trace("finish", leader=True)[-1]["facts"] == calm["facts"]
    assert "the leader was lost after training" in trial.events()
    final, model = (trial.scratch / f"saved/{n}/model.safetensors" for n in ("final", "model"))
    assert model.read_bytes() == final.read_bytes(), "one that skipped the training has saved"


def test_the_seed_of_the_arguments_changes_the_dropout(finish):
    fixed = {"max_steps": 1, "train_sampling_strategy": "sequential"}
    one, other = (finish(adapted("classifier"), env=given(**fixed, seed=seed)) for seed in (1, 2))
    assert column(one, "eval_loss")[0] == column(other, "eval_loss")[0]
    assert column(one, "loss") != column(other, "loss")


def test_a_job_of_one_process_keeps_its_one_device(lab, finish):
    trial = lab.start(adapted("sft", None), [scale(1, 3)], given(max_steps=4))
    assert trial.result() == finish(adapted("sft", 1), env=given(max_steps=4))["hash"]
    assert (
        "only 2 of the 3 replicas have work; to use more, raise virtual_devices" in trial.events()
    )


def test_a_larger_job_must_name_its_devices(lab):
    trial = lab.start(adapted("classifier", None), workers=2)
    message = trial.wait(State.FAILED).message
    assert "--virtual-devices 2` trains as torchrun would here, with a global batch of 8" in message
    assert not trial.trace("step")


def test_the_example_from_a_cold_start(lab):
    """Only here are the libraries changed as the script imports them."""
    script = EXAMPLES / "trainer_classifier.py"
    command = [sys.executable, "-m", "shoal.transformers", str(script), "out", "--epochs", "1"]
    trial = lab.start(command, env={"SHOAL_WARM_START": "0"})
    assert trial.wait().step == 42
    assert float(re.search(r"accuracy ([\d.]+), weights", trial.log())[1]) > 0.4


@needs_a_model
def test_a_pretrained_model(disturb):
    disturb(adapted("sft"))


@needs_a_model
def test_the_pretrained_example_writes_one_adapter_at_any_size(lab):
    def train(workers):
        script = str(EXAMPLES / "trainer_sft.py"), str(EXAMPLES.parent / "LICENSE"), f"{workers}"
        options = "--steps=2", f"--model={os.environ['PRETRAINED']}"
        adapter = sys.executable, "-m", "shoal.transformers", "--virtual-devices=2"
        assert lab.start([*adapter, *script, *options], workers=workers).wait().step == 2
        return (lab.folder / f"{workers}/adapter_model.safetensors").read_bytes()

    assert train(1) == train(2)


@pytest.mark.long
def test_its_replicas_check_each_other_and_a_rerun_leaves_its_checkpoints_alone(lab, finish):
    options = given(max_steps=4, verify_every=2)
    trial = lab.start(adapted("sft"), env=options, workers=2)
    calm = finish(adapted("sft"), env=given(max_steps=4))
    assert trial.result() == calm["hash"]
    assert trial.trace("finish", leader=True)[-1]["facts"] == calm["facts"]
    assert len(trial.trace("check")) == 2 * 2
    saved = list((trial.scratch / "saved").glob("checkpoint-*/*"))
    written = [path.stat().st_mtime_ns for path in saved]
    assert "is reproduced bit for bit" in shoal("verify", trial.name).stdout
    assert saved and [path.stat().st_mtime_ns for path in saved] == written
