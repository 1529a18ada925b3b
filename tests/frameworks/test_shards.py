"""The oracle is the same script, undisturbed and with a model that is not sharded."""

import json

import pytest
import torch

from shoal.common.job.status import State
from shoal.training.data.batches import map_tensors
from tests.acts import expect_size, kill, suspend
from tests.frameworks.test_trainer import adapted, given
from tests.harness import python, shoal
from tests.training.test_everyday import without_acts

LIGHTNING = python("with_lightning.py")
ONE_GROUP = {"procs": 2, "shards": 2}
TWO_GROUPS = ONE_GROUP | {"workers": 2}
FILES = (".safetensors", "optimizer.pt", "config.json", ".ckpt")


def contents(path):
    """Read with no process group, and as stock frameworks read them."""
    if path.suffix == ".json":
        return {
            k: sorted(v) if type(v) is list else v for k, v in json.loads(path.read_text()).items()
        }
    if path.suffix == ".safetensors":
        return path.read_bytes()
    state = torch.load(path, weights_only=True)
    state = [state["state_dict"], state["optimizer_states"]] if "loops" in state else state
    return map_tensors(state, lambda tensor: (tensor.dtype, tensor.tolist()), "grad_fn")


def saved_by(trial):
    folder = trial.scratch / "saved"
    paths = (path for path in folder.rglob("*") if path.name.endswith(FILES))
    return {path.relative_to(folder): contents(path) for path in paths}


def assert_alike(trial, calm):
    assert trial.result() == calm.result()
    ours, theirs = (job.trace("finish", leader=True)[-1]["facts"] for job in (trial, calm))
    assert ours == theirs
    assert saved_by(trial) == saved_by(calm) != {}
    assert "the model is sharded in" in trial.events()


def test_sft_with_lora(lab):
    command, env = adapted("sft"), given(max_steps=3)
    trial = lab.start(command, env=env, **ONE_GROUP)
    assert_alike(trial, lab.start(command, env=env))
    assert "sharded in 2 blocks" in trial.events()


def test_a_classifier_stops_early_through_the_death_of_a_process(lab):
    command, env = adapted("classifier"), given(eval_steps=1, save_steps=1)
    trial = lab.start(command, [kill(2, 0, shard=1), expect_size(2, 2)], env, **TWO_GROUPS)
    assert_alike(trial, lab.start(command, env=env))
    assert trial.status().step == 6
    assert len(trial.trace("start")) == 4 + 2, "the other group was restarted"
    assert trial.sizes() == [2, 1, 2]
    assert "resuming" not in trial.events()


def test_lightning(lab):
    env = given(max_epochs=2, limit_train_batches=4)
    trial = lab.start(LIGHTNING, env=env, **ONE_GROUP)
    assert_alike(trial, lab.start(LIGHTNING, env=env))


def test_awkward_models_keep_their_bits_or_are_refused_by_name(lab):
    command = python("awkward_models.py")
    trial, calm = lab.start(command, **ONE_GROUP), lab.start(command)
    trial.wait(), calm.wait()
    (ours,), (theirs,) = (job.trace("results", shard=0) for job in (trial, calm))
    assert ours["results"] == theirs["results"]
    assert theirs["most_whole"]["Task"] == 3
    assert [ours["most_whole"][name] for name in ("Task", "Recomputed", "Repeated")] == [1, 1, 1]
    told = {entry["words"]: entry["told"] for entry in trial.trace("refusal", shard=0)}
    assert len(told) == 11
    assert {words: message for words, message in told.items() if words not in message} == {}


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dpo", {"max_steps": 3, "lora": True, "bf16": True}),
        ("dpo", {"max_steps": 3, "precompute_ref_log_probs": True}),
        ("own_loss", {"max_steps": 6, "activation_checkpointing": True}),
        ("streamed_translation", {"max_steps": 3, "dataloader_num_workers": 1}),
    ],
)
def test_subclasses_on_three_shards(lab, kind, options):
    trial = lab.start(adapted(kind), env=given(**options), procs=3, shards=3)
    assert_alike(trial, lab.start(adapted(kind), env=given(**options)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "options", "checkpoint"),
    [
        (adapted("sft"), {"dropout": 0.0, "max_steps": 6}, "checkpoint-3"),
        (LIGHTNING, {"plain": True, "max_epochs": 2}, "step=3.ckpt"),
    ],
    ids=["trainer", "lightning"],
)
def test_a_frameworks_own_checkpoint_loads_into_shards(lab, command, options, checkpoint):
    first = lab.start(command, env=given(**options))
    first.wait()
    (path,) = first.scratch.rglob(checkpoint)
    trial = lab.start(command, env=given(**options, start_from=str(path)), **ONE_GROUP)
    trial.wait()
    ours, theirs = (job.trace("finish", leader=True)[-1] for job in (trial, first))
    assert ours["facts"].get("weights", ours["hash"]) == theirs["facts"].get(
        "weights", theirs["hash"]
    )
    assert min(entry["step"] for entry in trial.trace("step")) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "options", "shards"),
    [(adapted("sft"), {"max_steps": 10}, 1), (LIGHTNING, {"max_epochs": 2}, 3)],
    ids=["trainer", "lightning"],
)
def test_a_leader_dies_in_a_save_and_the_job_resumes_with_other_shards(
    lab, command, options, shards
):
    acts = [kill(2, 0, at="writing", shard=0), expect_size(3, 2), suspend(7)]
    trial = lab.start(command, acts, given(**options), **TWO_GROUPS)
    calm = lab.start(command, env=given(**options))
    trial.wait(State.SUSPENDED)
    assert len(trial.trace("act", do="signal")) == 1
    trial.job.folder.write_record(without_acts(trial.job.folder.read_record()))
    shoal(
        "resume", trial.name, "--workers=1", f"--procs={shards}", f"--shards={shards}", check=True
    )
    assert_alike(trial, calm)


@pytest.mark.long
def test_an_ending_outlasts_its_leaders_group(lab):
    command, env = adapted("classifier"), given(max_steps=2, eval_steps=1, save_steps=1)
    trial = lab.start(command, [kill(None, 0, at="trained", shard=1)], env, **TWO_GROUPS)
    assert_alike(trial, lab.start(command, env=env))
    assert "the leader was lost after training" in trial.events()


@pytest.mark.long
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("sharded", "a block's weight is used outside its block"),
        ("gathered", "blocks.0.gate.weight is used outside its block"),
        ("skipped", "training_step returned None"),
    ],
)
def test_a_flawed_loss_stops_the_first_step(lab, flaw, words):
    status = lab.start(python("awkward_models.py", flaw), **ONE_GROUP).wait(State.FAILED)
    assert words in status.message and not status.step
