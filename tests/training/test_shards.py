"""Replicas of several processes. The oracle is the same script, undisturbed in one process."""

import contextlib
import os
import re
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.errors import UsageError
from shoal.training.shards import refusals
from tests.acts import expect_size, gate, kill, send, suspend
from tests.harness import EXAMPLES, ROOT, python, shoal

TRANSFORMER = python("sharded.py", 8, "average")
TWO_GROUPS = {"workers": 2, "procs": 2, "shards": 2}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def check_that_only_one_group_restarted(trial):
    assert sorted(len(trial.pids(worker)) for worker in (0, 1)) == [2, 4]
    assert "resuming" not in trial.events()
    for pid in {entry["pid"] for entry in trial.trace("step")}:
        steps = [entry["step"] for entry in trial.trace("step", pid=pid)]
        assert steps == list(range(steps[0], steps[-1] + 1)), "a step was redone or skipped"


@pytest.mark.parametrize(
    ("arguments", "shards"),
    [
        ("6 meta bf16 weights twice foreach", 4),
        long("6 meta bf16 weights twice foreach", 2),
        *(long(rest, k) for rest in ("8", "12 frozen checkpointing streams") for k in (2, 4)),
        long("6 scaler", 4),
        long("5 global", 2),
    ],
)
def test_the_weights_do_not_depend_on_the_shards(lab, calm, arguments, shards):
    command = python("sharded.py", *arguments.split())
    trial = lab.start(command, procs=shards, shards=shards)
    assert trial.result() == calm(command)["hash"]

    shoal("download", trial.name, "--out-dir=results", check=True)
    folder = lab.folder / "results" / trial.name
    downloaded, gathered = (
        load_file(folder / "model.safetensors"),
        torch.load(folder / "weights.pt"),
    )
    torch.testing.assert_close(downloaded, dict(gathered), rtol=0, atol=0)


def test_a_group_dies_and_returns_and_the_job_resumes_with_other_shards(lab, calm):
    acts = [
        kill(1, 0, shard=1),
        expect_size(2, 2),
        gate("look", step=3, rank=0, shard=0),
        suspend(3),
        expect_size(4, 1),
        suspend(5),
    ]
    trial = lab.start(TRANSFORMER, acts, **TWO_GROUPS)
    trial.wait_for_act("gate")
    trial.wait_for(lambda: "REPLICAS: 2 x 2 shards" in shoal("get", trial.name).stdout)
    trial.open_gate("look")
    trial.wait(State.SUSPENDED)
    check_that_only_one_group_restarted(trial)
    assert trial.sizes()[-1] == 2

    shoal("resume", trial.name, "--workers=1", "--procs=4", "--shards=4", check=True)
    trial.wait(State.SUSPENDED)
    shoal("resume", trial.name, "--procs=1", "--shards=1", check=True)
    assert trial.result() == calm(TRANSFORMER)["hash"]
    assert [len(trial.trace("step", step=step)) for step in (3, 4, 7)] == [4, 4, 1]


@pytest.mark.long
@pytest.mark.parametrize(
    "fault",
    [
        kill(3, 0, "exchange", shard=0),
        kill(3, 1, "exchange", shard=1),
        kill(3, 0, "stepped", shard=1),
        kill(None, 0, "saving", shard=1, after=2),
        send(signal.SIGSTOP, 3, 0, shard=1),
        {"do": "hang", "at": "compute", "step": 3, "rank": 1, "shard": 1},
        {"do": "raise", "at": "compute", "step": 3, "rank": 1, "shard": 1},
    ],
    ids=lambda act: f"{act.get('signal', act['do'])} at {act['at']} in shard {act['shard']}",
)
def test_one_process_takes_only_its_own_group_with_it(lab, calm, fault):
    is_freeze = fault.get("signal") == signal.SIGSTOP
    timeouts = {"liveness_timeout": 5.0} if is_freeze else {}
    if fault["do"] == "hang":
        timeouts = {"liveness_timeout": 20.0, "step_timeout": 20.0}
    trial = lab.start(TRANSFORMER, [fault, expect_size(6, 2)], **TWO_GROUPS, **timeouts)
    if is_freeze:
        trial.wait_for(lambda: trial.trace("step", step=5), "training without the frozen group")
        with contextlib.suppress(ProcessLookupError):
            os.kill(trial.wait_for_act("signal")["pid"], signal.SIGCONT)
    assert trial.result() == calm(TRANSFORMER)["hash"]
    check_that_only_one_group_restarted(trial)
    assert trial.sizes()[-1] == 2


@pytest.mark.long
def test_a_signal_to_one_process_makes_its_group_leave_between_steps(lab, calm):
    trial = lab.start(TRANSFORMER, [send(signal.SIGTERM, 3, 0, shard=1)], **TWO_GROUPS)
    assert trial.result() == calm(TRANSFORMER)["hash"]
    assert (trial.sizes(), len(trial.trace("start"))) == ([2, 1], 4)
    assert "worker-0 left on a signal" in trial.events()


@pytest.mark.long
def test_the_only_group_goes_back_to_its_checkpoint(lab, calm):
    trial = lab.start(TRANSFORMER, [kill(5, 0, shard=1)], procs=2, shards=2)
    assert trial.result() == calm(TRANSFORMER)["hash"]
    assert "resuming from the checkpoint of step" in trial.events()


FULL_FOR_SHARD_1 = """
import errno, pathlib, rig, runpy, sys
from shoal.common.checkpoint_format.layout import DRAFT, Entry
from shoal.training.checkpoint import tensor_file

debris, write = pathlib.Path("out/checkpoints", Entry.new(0, (999, 0)).folder), tensor_file.write

def write_if_there_is_room(*arguments):
    if rig.place()["shard"] == 1:
        if rig.once("a writer was killed"):
            debris.mkdir()
            (debris / DRAFT).touch()
        if debris.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
    return write(*arguments)

tensor_file.write, sys.argv = write_if_there_is_room, sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_what_a_killed_writer_left_gives_way_whichever_shard_finds_the_disk_full(lab, calm):
    command = lab.script(FULL_FOR_SHARD_1) + TRANSFORMER[1:]
    trial = lab.start(command, procs=2, shards=2, output_dir=str(lab.folder / "out"))
    assert trial.result() == calm(TRANSFORMER)["hash"]
    assert "No space left on device" in trial.events()


SCRIPT = """
import shoal, torch
from torch import nn
run = shoal.join({options})
model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)).to(run.device)
{shard}
optimizer = torch.optim.{optimizer}(model.parameters())
run.track(model=model, optimizer=optimizer)
for step in run.steps(torch.ones(4, 4), batch_size=1, global_batch_size=2, epochs=1):
    for batch in step:
        step.backward(model(batch).mean())
    {after}
    optimizer.step()
"""
SOUND = {"options": "", "shard": "run.shard(model)", "optimizer": "AdamW", "after": ""}
STOCK_CLIPPING = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"shard": ""}, "model was not given to run.shard; call that on each block"),
        ({"after": STOCK_CLIPPING}, "rounds by the number of shards; use run.clip_grad_norm_"),
        long({"optimizer": "Adafactor"}, "the result would depend on --shards; use AdamW or SGD"),
        long({"after": "run.is_leader and model(batch)"}, "use the model in no leader-only code"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_the_cure(lab, flaw, message):
    trial = lab.start(lab.script(SCRIPT.format(**SOUND | flaw)), procs=2, shards=2)
    assert message in trial.wait(State.FAILED).message


@pytest.mark.long
def test_a_job_that_gives_up_repeatable_bits_may_clip_as_it_likes(lab):
    script = SCRIPT.format(**SOUND | {"after": STOCK_CLIPPING, "options": "deterministic=False"})
    assert lab.start(lab.script(script), procs=2, shards=2).wait().step == 2


def test_shards_must_divide_a_workers_processes():
    with pytest.raises(UsageError, match="give --procs a multiple of 2"):
        JobSpec(name="job", command=("true",), working_dir="/", procs=3, shards=2)


@pytest.mark.parametrize(
    ("kind", "is_elementwise"),
    [("SGD", True), ("AdamW", True), ("Adafactor", False), ("Muon", False), ("LBFGS", False)],
)
def test_an_optimizer_is_tried_on_split_weights(run, kind, is_elementwise):
    run.shard(layer := nn.Linear(4, 4, bias=False))
    refusal = pytest.raises(UsageError, match=f"optimizer, a {kind}, .* depend on --shards")
    with contextlib.nullcontext() if is_elementwise else refusal:
        refusals.check_elementwise("optimizer", getattr(torch.optim, kind)(layer.parameters()))


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("run.shard(model, mesh=1)", "run.shard takes no mesh"),
        (
            "run.shard(model, offload_policy=torch.distributed.fsdp.CPUOffloadPolicy())",
            "run.shard takes no CPUOffloadPolicy",
        ),
        ("run.shard(model.parameters())", "run.shard takes a module"),
        (
            "model.scale = nn.Parameter(torch.ones(3, device='meta')); run.shard(model)",
            r"Sequential.scale was built on the meta device, and has no values",
        ),
    ],
)
def test_a_mistake_in_sharding_is_named(execute, shard, message):
    with pytest.raises(UsageError, match=message):
        execute(SCRIPT.format(**SOUND | {"shard": shard}))


def test_stock_clipping_is_refused_with_one_shard_too(execute):
    with pytest.raises(UsageError, match=r"use run\.clip_grad_norm_"):
        execute(SCRIPT.format(**SOUND | {"after": STOCK_CLIPPING}))


@pytest.mark.long
def test_the_example_prints_one_hash(lab):
    text = ROOT / "README.md"
    command = [sys.executable, str(EXAMPLES / "sharded_language_model.py"), str(text), "--steps=3"]
    hashes = []
    for options in ({}, TWO_GROUPS):
        trial = lab.start(command, **options)
        trial.wait()
        hashes += re.findall(r"weights (\w{16})", trial.log())
    assert len(hashes) == 2
    assert hashes[0] == hashes[1]
