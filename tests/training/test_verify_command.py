"""`shoal verify`, on jobs that have run."""

import hashlib
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from shoal.client import verification
from shoal.client.verification import _choose, _fit
from shoal.common.checkpoint_format.layout import Entry
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.errors import UsageError
from tests.harness import PATIENCE, shoal

SCRIPT = """
import os, pathlib, torch, classifier, shoal
run = shoal.join(checkpoint_every=4, keep_checkpoints=9)
model = classifier.make_model().to(run.device)
model.register_parameter("frozen", torch.nn.Parameter(torch.ones(1 << 15), requires_grad=False))
optimizer, notes = torch.optim.Adam(model.parameters(), float(os.environ["RATE"])), {"seen": 0}
run.track(model=model, optimizer=optimizer, notes=notes)
for _ in range(2):
    for step in run.steps(classifier.Noisy(), batch_size=4, global_batch_size=12, max_steps=5):
        for inputs, labels, _ in step:
            step.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        notes["seen"] += 1
        run.log(loss=step.loss)
        pass  # An edit.
    run.evaluate(classifier.Noisy(), lambda batch: {"mean": model(batch[0]).mean()}, batch_size=64)
pathlib.Path("published").touch()
"""


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_it_says_whether_the_bits_agree_and_touches_nothing(lab, monkeypatch):
    monkeypatch.setenv("RATE", "0.01")
    trial = lab.start(lab.script(SCRIPT), workers=2)
    trial.wait()
    monkeypatch.setenv("RATE", "0.5")  # The job's own environment counts.
    (lab.folder / "published").unlink()
    before = contents(lab.folder / "home/jobs")

    def verify(*options, edit="pass"):
        lab.script(SCRIPT.replace("pass", edit))
        done = shoal("verify", trial.name, *options)
        return done.returncode, done.stdout + done.stderr

    for options, span in (((), "8 to step 10"), (("--from", 5), "5 to step 8")):
        status, said = verify(*options)
        assert (status, f"{span}, job {trial.name} is reproduced" in said) == (0, True), said
    flip = "if step.index == 3: model[4].bias.data.view(torch.int32)[0] ^= 1; notes['seen'] = 0"
    status, said = verify("--from", 0, edit=flip)
    assert (status, said.splitlines()[1:3]) == (1, ["  model.4.bias", "  notes.seen"]), said
    assert "and here is" not in said
    status, said = verify(edit="1 / 0")
    assert (status, "ZeroDivisionError" in said) == (3, True), said
    status, said = verify("--from", 7)
    assert (status, "has no checkpoint '7'" in said) == (2, True), said

    assert contents(lab.folder / "home/jobs") == before
    assert not (lab.folder / "published").exists()
    assert not list((lab.folder / "home").glob(".verify-*"))
    last = json.loads(shoal("checkpoints", trial.name, "-o", "json").stdout)[-1]
    Path(last["path"], "model.safetensors").write_bytes(b"")
    status, said = verify()
    assert (status, "is damaged" in said) == (3, True), said


def test_the_rerun_stops_in_good_order(lab, monkeypatch):
    monkeypatch.setenv("RATE", "0.01")
    trial, ends = lab.start(lab.script(SCRIPT)), []
    trial.wait()

    def watch(rerun):
        ends.append(rerun.wait(PATIENCE))
        return ends[0]

    verification.verify(trial.job, "0", print, watch)
    assert [(end.status, end.step) for end in ends] == [(State.SUSPENDED, 4)], ends


SHARDED = """
import torch, shoal
run = shoal.join(checkpoint_every=2)
frozen = torch.nn.Linear(301, 299).requires_grad_(False)
model = torch.nn.Sequential(frozen, torch.nn.Linear(299, 2))
run.shard(model.to(run.device))
optimizer = torch.optim.Adam(model.parameters())
run.track(model=model, optimizer=optimizer)
for step in run.steps(torch.randn(64, 301), batch_size=2, global_batch_size=8, max_steps=4):
    for batch in step:
        step.backward(model(batch).square().mean())
    optimizer.step()
    pass  # An edit.
"""


@pytest.mark.long
def test_checkpoints_in_parts_are_compared_at_any_number_of_shards(lab, monkeypatch):
    """Of three shards, one has no row of the last layer. Processes stand in for GPUs."""
    trial = lab.start(lab.script(SHARDED), procs=3, shards=3)
    trial.wait()

    def differences(which=None, make=verification._spec_of_the_rerun, **shape):
        monkeypatch.setattr(
            verification, "_spec_of_the_rerun", lambda *given: replace(make(*given), **shape)
        )
        found = verification.verify(trial.job, which, print, lambda job: job.wait(PATIENCE))
        assert {"model.0.weight", "optimizer.state.2.exp_avg"} <= found.stored.tensors.keys()
        return found.stored.differences(found.repeated)

    assert differences("0") == differences(procs=4, shards=2) == []
    last_rows = "model[0].weight.data.to_local()[-1] += step.index == 3"
    lab.script(SHARDED.replace("pass", last_rows))
    assert differences() == ["model.0.weight"]


def test_the_rerun_keeps_the_shards_if_it_has_the_gpus():
    spec = JobSpec(name="job", command=("true",), working_dir="/", gpus=8, shards=4)
    fitted = [_fit(spec, at_hand) for at_hand in (0, 1, 3, 6, 16)]
    assert fitted == [(0, 1), (1, 1), (3, 3), (4, 4), (8, 4)]


def test_the_two_checkpoints_are_of_one_timeline_and_have_steps_between_them():
    places = [(1, 6, 1), (1, 6, 0), (1, 4, 0), (0, 9, 0), (0, 8, 0), (0, 4, 0)]
    entries = [Entry.new(timeline, (step, call)) for timeline, step, call in places]
    assert _choose("job", entries, None, False) == (entries[2], entries[1])
    assert _choose("job", entries, "8", False) == (entries[4], entries[3])
    assert _choose("job", entries[:2], None, False) == (None, entries[1])
    for known, which, has_an_origin in (
        ([], None, False),
        (entries, "6", False),
        (entries, "0", True),
    ):
        with pytest.raises(UsageError, match="checkpoint"):
            _choose("job", known, which, has_an_origin)
