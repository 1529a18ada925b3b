"""Keeping checkpoints, going back to one, starting from another job's, and looking at a job."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import shoal as library
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.job.output import open_filesystem
from shoal.common.job.status import State
from shoal.training.checkpoint.store import CheckpointStore
from tests.acts import expect_size, gate, kill, scale, suspend
from tests.harness import python, shoal

SET_UP = """
import rig, torch
run = rig.join(checkpoint_every=2, keep_checkpoints=4)
model = torch.nn.Sequential(torch.nn.Linear(2, 9000), torch.nn.Linear(9000, 1)).to(run.device)
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
run.track(model=model, optimizer=optimizer)
"""
LOOP = """
for step in rig.steps(torch.randn(9, 2), batch_size=1, global_batch_size=3, max_steps=12):
    for batch in step:
        step.backward(model(batch).square().mean())
    optimizer.step()
    run.log(loss=step.loss)
    if step.index in (0, 2):
        run.checkpoint("best")
rig.finish(model)
if run.is_leader:
    torch.save(model.state_dict(), run.output_dir / "model.pt")
"""


def listed(name):
    return json.loads(shoal("checkpoints", name, "-o", "json").stdout)


def test_a_job_goes_back_and_another_starts_from_it(lab):
    command = lab.script(SET_UP + LOOP)
    trial = lab.start(command, workers=2)
    expected, before = trial.result(), listed(trial.name)
    steps = [(entry["step"], entry["name"]) for entry in before]
    assert steps == [(3, "best"), (6, None), (8, None), (10, None), (12, None)]
    assert before[0]["bytes"] == sum(p.stat().st_size for p in Path(before[0]["path"]).iterdir())

    for which in ("worst", "7"):
        refusal = shoal("resume", trial.name, "--from", which)
        assert (refusal.returncode, refusal.stderr.count("\n")) == (2, 1)
        assert f"no checkpoint '{which}'; it has 12, 10, 8, 6, best" in refusal.stderr
    record = trial.job.folder.read_record()
    record.spec.env["ACTS"] = json.dumps([kill(5, 0, "stepped"), expect_size(7, 3)])
    trial.job.folder.write_record(record)
    assert shoal("resume", trial.name, "--from", "best", "--workers", 3).returncode == 0
    assert trial.result() == expected
    assert trial.trace("step", size=3, step=3) and trial.trace("step", size=3, step=11)
    assert trial.trace("act", do="signal") and len(trial.pids(0)) == 3
    after = listed(trial.name)
    assert [entry["path"] for entry in after if entry["set_aside"]] == [e["path"] for e in before]
    assert [line["step"] for line in library.get(trial.name).metrics()] == list(range(12))

    folder = Path(shoal("download", trial.name, "--out-dir", "copy").stdout.strip())
    whole, saved = safetensors.torch.load_file(folder / "model.safetensors"), folder / "model.pt"
    torch.testing.assert_close(whole, dict(torch.load(saved, "cpu")), rtol=0, atol=0)

    options = "--from", before[1]["path"], "--output-dir", "branch"
    branch = shoal("run", "--name", "branch", *options, "--", *command)
    assert "resuming from the checkpoint of step 6" in branch.stderr
    assert json.loads((lab.folder / "trace").read_text().splitlines()[-1])["hash"] == expected
    assert listed(trial.name) == after
    missing = shoal("submit", "--from", lab.folder / "nowhere", "--", *command)
    assert (missing.returncode, "there is no checkpoint at" in missing.stderr) == (2, True)


def test_a_job_that_starts_from_another_and_adds_an_average_is_disturbed(lab):
    first = lab.start(lab.script(SET_UP + LOOP))
    first.wait()
    env = {"SHOAL_START_FROM": listed(first.name)[0]["path"]}
    added = "run.track(ema=(ema := torch.optim.swa_utils.AveragedModel(model)))"
    loop = LOOP.replace("run.log(loss=step.loss)", "ema.update_parameters(model)")
    command = lab.script(SET_UP + added + loop.replace("finish(model)", "finish(model, ema)"))
    expected = lab.start(command, env=env).result()
    trial = lab.start(command, [scale(3, 3), kill(6, 0, "stepped"), suspend(9)], env, workers=2)
    trial.wait(State.SUSPENDED)
    assert trial.trace("act", do="signal") and trial.trace("step", size=3)
    record = trial.job.folder.read_record()
    record.spec.env["ACTS"] = "[]"
    trial.job.folder.write_record(record)
    trial.job.resume(2)
    assert (trial.result(), trial.sizes()[-1]) == (expected, 2)


IN_PROCESS = """
run = shoal.join(checkpoint_every=1)
model = nn.Linear(2, 1).to(run.device)
tracked = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
run.track(**tracked, **more(model))
for step in run.steps(torch.randn(9, 2), batch_size=1, global_batch_size=3, max_steps=steps):
    for batch in step:
        step.backward(model(batch).square().mean())
    tracked["optimizer"].step()
"""


def nothing_more(_):
    return {}


def test_a_late_writer_from_the_timeline_that_was_left_never_wins(execute):
    execute(IN_PROCESS, steps=6, more=nothing_more)
    late_writer, catalog = CheckpointStore("out"), Catalog(*open_filesystem("out"))
    late = late_writer.load_newest(pytest.fail)
    catalog.begin_timeline(catalog.finished()[-1])
    for late.progress.step in range(100, 110):
        late_writer.save(late)
    assert CheckpointStore("out").load_newest(pytest.fail).progress.step == 4
    assert execute(IN_PROCESS, steps=5, more=nothing_more).step.index == 4
    for entry in catalog.current():
        Path("out/checkpoints", entry.folder, "model.safetensors").write_bytes(b"")
    with pytest.raises(library.ShoalError, match="no whole one is left"):
        CheckpointStore("out").load_newest(print)


def test_an_output_of_another_run_does_not_outrank_from_in_silence(execute, monkeypatch):
    execute(IN_PROCESS, steps=2, more=nothing_more, out="first")
    execute(IN_PROCESS, steps=3, more=nothing_more, out="second")
    monkeypatch.setenv("SHOAL_START_FROM", "first")
    with pytest.raises(library.ShoalError, match="holds the checkpoints of another run"):
        execute(IN_PROCESS, steps=4, more=nothing_more, out="second")
    execute(IN_PROCESS, steps=2, more=nothing_more)
    shutil.rmtree("first")
    assert execute(IN_PROCESS, steps=4, more=nothing_more).run._job.progress.origin == "first"


def test_an_object_can_be_added_to_a_resumed_script(execute, capsys):
    calm, best = execute(IN_PROCESS, steps=5, more=nothing_more, out="calm").model, {"loss": 9}
    execute(IN_PROCESS, steps=3, more=nothing_more)
    with pytest.raises(library.ShoalError, match="cannot begin half way"):
        execute(IN_PROCESS, steps=5, more=lambda m: {"adam": torch.optim.Adam(m.parameters())})

    def more(model):
        return {"ema": torch.optim.swa_utils.AveragedModel(model), "best": best}

    assert torch.equal(execute(IN_PROCESS, steps=5, more=more).model.weight, calm.weight)
    assert "ema is not in the checkpoint, and starts from the script's" in capsys.readouterr().err
    best["loss"] = 0
    execute(IN_PROCESS, steps=6, more=more)
    assert best == {"loss": 9}


def test_a_name_between_loops_and_a_bad_one(execute):
    run = execute(IN_PROCESS, "run.checkpoint('warm')", steps=2, more=nothing_more).run
    assert len(list(Path("out/checkpoints").glob("step-00000002-call-1-*-as-warm"))) == 1
    longer = IN_PROCESS + "run.checkpoint('warm')\n" + IN_PROCESS[IN_PROCESS.index("for step") :]
    assert execute(longer, steps=2, more=nothing_more).step.index == 3
    for name in ("12", "../up", "", None):
        with pytest.raises(library.ShoalError, match="cannot name a checkpoint"):
            run.checkpoint(name)


FROZEN = """
run, model, average = shoal.join(checkpoint_every=1), nn.Linear(200, 200), nn.Linear(200, 200)
run.track(model=model.requires_grad_(False), average=average.requires_grad_(False))
for step in run.steps(range(9), batch_size=1, global_batch_size=1, max_steps=steps):
    average.weight += 1
    model.weight.data[0, 1] += step.index == 1  # Which no sample of the values shows.
"""


def test_frozen_weights_that_change_or_are_damaged_are_stored_anew(execute):
    calm = execute(FROZEN, steps=7, out="calm").model
    execute(FROZEN, steps=6)
    (shared,) = Path("out/checkpoints/frozen").iterdir()
    assert min(p.stat().st_size for p in Path("out").glob("*/*/average.safetensors")) > 160_000
    assert torch.equal(execute(FROZEN, steps=7).model.weight, calm.weight)
    checkpoint = CheckpointStore("out").load_newest(pytest.fail)
    shared.write_bytes(shared.read_bytes()[:-1] + b"?")
    with pytest.raises(library.ShoalError, match="does not match its checksum"):
        CheckpointStore("out").load_newest(print)
    checkpoint.frozen = {("model", "weight"), ("model", "bias")}
    CheckpointStore("out").save(checkpoint)
    assert CheckpointStore("out").load_newest(pytest.fail).progress.step == 7


def test_stacks_show_where_each_replica_stands(lab, calm):
    command = python("classifier.py")
    trial = lab.start(command, [gate("look", "compute", step=3, rank=1)], workers=2)
    trial.wait_for_act("gate")

    def stacks():
        found = shoal("stacks", trial.name).stdout.split("\n\n")
        return "in run_round" in found[0] and found

    first, second = trial.wait_for(stacks, "rank 0 to wait for rank 1")
    assert first.startswith("worker-0, rank 0:")
    assert second.startswith("worker-1, rank 1:") and "in _perform" in second
    trial.open_gate("look")
    assert trial.result() == calm(command)["hash"] and "run_round" not in trial.log()
    assert "only a running job" in shoal("stacks", trial.name).stderr


NO_KERNEL = """
import sys, rig, torch
run = rig.join(deterministic=sys.argv[1] == "yes")
model = torch.nn.Linear(1, 2).to(run.device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
for step in rig.steps(torch.ones(9, 1), batch_size=1, global_batch_size=3, max_steps=8):
    for batch in step:
        step.backward(model(batch).put_(batch.long()[0], batch[0]).sum())
    optimizer.step()
rig.finish(model)
"""


def test_an_operation_with_no_deterministic_kernel_points_to_the_way_out(lab, calm):
    message = lab.start([*lab.script(NO_KERNEL), "yes"]).wait(State.FAILED).message
    assert "put_ does not have a deterministic" in message and "deterministic=False" in message
    command = [*lab.script(NO_KERNEL), "no"]
    trial = lab.start(command, [kill(1, 0, "stepped"), expect_size(2, 2)], workers=2)
    expected = trial.result()
    assert expected == calm(command)["hash"] and len(trial.pids(0)) == 2
    assert [entry["hash"] for entry in trial.trace("finish")] == [expected] * 2
    assert trial.events().count("is not repeatable") == 1
