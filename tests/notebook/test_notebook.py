"""FabricModel and the Python client, outside Jupyter."""

import json
import os
import re
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch

import shoal
from shoal.errors import ShoalError, UsageError
from shoal.notebook import FabricModel, download
from tests.harness import PROGRAMS, python, wait_until


def fabric(lab, warm_python, style="newer", **settings):
    (lab.folder / "home").mkdir(exist_ok=True)
    (lab.folder / "home/config.yaml").write_text("slots: 4\n")
    command = python("fabric.py", style, json.dumps(settings))
    (result,) = warm_python.run(command)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]) | {"said": result.stderr}


def test_the_result_follows_the_ceiling_and_not_the_workers_or_the_api(lab, warm_python):
    wide = fabric(lab, warm_python, engines_number=4, num_dataloader_threads=1)
    assert "no GPU was found, so this trains on the CPU" in wide["said"]
    steps = [call for call in wide["calls"] if call[0] == "train"]
    assert [call[1:4] for call in steps] == [[4 * n + 4, n // 4, 4] for n in range(12)]
    *_, (kind, _, epoch, metrics), end = wide["calls"]
    assert (kind, epoch, end, metrics["accuracy"] > 0.8) == ("test", 2, ["end"], True)
    losses = [line["loss"] for line in shoal.get(wide["job"]).metrics() if "loss" in line]
    assert steps[5][4]["loss"] == pytest.approx(sum(losses[4:6]) / 2)
    names = zipfile.ZipFile(wide["zip"]).namelist()
    assert Path(wide["zip"]).stat().st_mode & 0o777 == 0o600
    assert {"model/train/model_epoch_2.pth", "model/train/model_epoch_final.pth"} <= set(names)
    assert zipfile.ZipFile(download("again")).namelist() == names

    older = fabric(lab, warm_python, "older", effective_batch_size=32, worker_device_type="cpu")
    assert older["hash"] == wide["hash"]
    assert older["calls"][5] == [
        "train",
        24,
        *(
            pytest.approx(steps[5][4][name] * scale)
            for name, scale in (("loss", 1), ("accuracy", 100))
        ),
    ]
    assert shoal.get(older["job"]).metrics()[-1]["test_loss"] == 64

    text = (PROGRAMS / "fabric.py").read_text()
    aliased = "from callbacks import Callback\nfrom pyedt.fabric_model import FabricModel"
    script = lab.script(text.replace("from shoal.notebook import Callback, FabricModel", aliased))
    trial = lab.start([*script, "newer", '{"engines_number": 4}'], workers=2)
    trial.wait()
    assert trial.log().count(wide["hash"]) == 2
    assert re.findall(r"save (\d)", trial.log()) == ["1", "2", "3"]
    assert len(shoal.jobs()) == 3


def test_training_twice_goes_on_with_the_schedule_and_never_from_an_old_folder(lab, capsys):
    class Decay:
        def on_epoch_end(self, epoch, save_model):
            self.scheduler.step()

    model, decay = torch.nn.Linear(1, 1), Decay()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    decay.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    data = [(torch.zeros(1), torch.tensor(0.0))] * 4
    fabric = FabricModel(
        model, lambda: (data, data), torch.nn.MSELoss(), optimizer, user_callback=decay
    )
    options = {"num_dataloader_threads": 0, "liveness_timeout": 60}
    fabric.train(3, 2, output_dir="out", **options)
    shown = capsys.readouterr()
    assert "after epoch 3, on the test set: loss" in shown.out
    assert (shown.err.count("UserWarning: Using a target size"), "overridden" in shown.err) == (
        1,
        False,
    )
    with pytest.raises(UsageError, match="holds another training"):
        fabric.train(1, 2, output_dir="out", **options)
    fabric.train(1, 2, **options)
    assert (decay.scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (4, 0.25)


def test_a_scripts_second_training_counts_its_epochs_anew(lab):
    script = """
import torch
from shoal.notebook import FabricModel

class Telling:
    def on_epoch_begin(self, epoch): print("epoch", epoch)

model, data = torch.nn.Linear(1, 1), [(torch.ones(1), torch.ones(1))]
parts = model, lambda: (data, data), torch.nn.MSELoss(), torch.optim.SGD(model.parameters())
for frequency in (0, 1):
    FabricModel(*parts, user_callback=Telling()).train(2, 1, 1, 0, checkpoint_freq=frequency)
"""
    trial = lab.start(lab.script(script))
    trial.wait()
    assert re.findall(r"\] epoch (\d)", trial.log()) == list("0101")


def test_missing_files_are_named_once_the_model_has_its_weights(lab):
    folder = lab.folder / "out/model/train"

    class Mishaps:
        def on_epoch_end(self, epoch, save_model):
            if epoch == 0:
                folder.mkdir(parents=True)
                for name in ("model_epoch_1.pth", "model_epoch_final.onnx"):
                    (folder / name).symlink_to(f"{os.devnull}/nowhere")
            if epoch == 2:  # As a leader leaves it that dies while it writes.
                (folder / "model_epoch_2.pth").write_bytes(b"PK")

    class Loss(torch.nn.Linear):
        def forward(self, output, target):
            return (output - target).square().mean() + self.weight.sum()

    model, loss = torch.nn.Linear(1, 1, bias=False), Loss(1, 1, bias=False)
    weights = [torch.nn.init.zeros_(part.weight) for part in (model, loss)]
    data, optimizer = [(torch.ones(1), torch.ones(1))], torch.optim.SGD(weights, 0.25)
    fabric = FabricModel(
        model,
        lambda: (data, data),
        loss,
        optimizer,
        user_callback=Mishaps(),
        save_to_onnx=True,
    )
    ends = "1.pth", "1_optimizer_state.pth", "2.pth", "final.onnx"
    missing = ", ".join(f"model_epoch_{end}" for end in ends)
    with pytest.raises(ShoalError, match=f"lacks {missing}: .*Not a directory"):
        fabric.train(3, 1, output_dir="out", num_dataloader_threads=0, liveness_timeout=60)
    assert (model.weight.item(), loss.weight.item()) == (0.875, -0.75)


def test_a_function_is_a_job(lab):
    def count(limit):
        run, model = shoal.join(), torch.nn.Linear(1, 1)
        run.track(model=model)
        for step in run.steps(torch.ones(4, 1), batch_size=1, global_batch_size=2):
            for batch in step:
                step.backward(model(batch).mean())
            run.log(size=run.world_size)
            if step.index >= limit and run.world_size == 2:
                print("done")
                break

    job = shoal.submit(count, 5, max_workers=2, liveness_timeout="1m")
    wait_until(job.metrics, "a first step")
    assert job.suspend().status == "SUSPENDED"
    shoal.get(job.name).resume(workers=2)
    last = job.wait().step
    assert [line["step"] for line in job.metrics()] == list(range(last))
    assert job.name.startswith("count-") and job.logs(tail=1, instance=1) == "done\n"
    assert (job.download("here") / "model.safetensors").exists()
    job.delete()
    assert shoal.jobs() == []
    assert shoal.submit("echo $A", env={"A": 7}).watch().exit_code == 0


def test_a_workers_exception_is_raised_here(lab):
    def stumble():
        raise KeyError("no such column")

    with pytest.raises(
        KeyError, match=r'(?s)in stumble\n +raise KeyError\("no such column"\)'
    ) as caught:
        shoal.submit(stumble, max_restarts=0).wait()
    assert isinstance(caught.value, shoal.JobFailedError)


def test_another_python_is_reported_before_its_code_is_loaded(lab, monkeypatch):
    monkeypatch.setattr("shoal.api.payload.packing.this_python", lambda: "cpython 3.4")
    with pytest.raises(shoal.JobFailedError, match=r"submitted from cpython 3\.4, and its workers"):
        shoal.submit(print, max_restarts=0).wait()


def test_mistakes_are_named_before_a_job_starts(lab):
    model, cache = torch.nn.Linear(1, 1), {"lock": threading.Lock()}
    optimizer = torch.optim.SGD(model.parameters())
    fabric = FabricModel(model, lambda: cache, torch.nn.MSELoss(), optimizer)
    for arguments, complaint in (
        ({}, r"cannot send datasets_function -> cache -> \['lock'\], a lock"),
        ({"worker_device_type": "gpu"}, "there is none on local"),
        ({"engine_number": 2}, "write engines_number"),
        ({"worker_nums": 2}, "write worker_num"),
        ({"effective_batch_size": 12}, "a multiple of batch_size"),
        ({"max_restarts": "3"}, "max_restarts is wrong"),
    ):
        with pytest.raises(UsageError, match=complaint):
            fabric.train(1, 8, **arguments)
    with pytest.raises(UsageError, match="made for another model"):
        FabricModel(torch.nn.Linear(1, 1), list, torch.nn.MSELoss(), optimizer)
    with pytest.raises(UsageError, match="two of the metrics have the same name"):
        FabricModel(model, list, torch.nn.MSELoss(), optimizer, metrics=[lambda *_: 0] * 2)
    assert shoal.jobs() == []


def test_a_users_own_module_outranks_an_alias(lab):
    (lab.folder / "lib").mkdir()
    (lab.folder / "lib/callbacks.py").write_text("OWN = 'mine'")
    code = "import sys; sys.path.append('lib'); import callbacks; print(callbacks.OWN)"
    job = shoal.submit([sys.executable, "-c", code])
    job.wait()
    assert "] mine" in job.logs()
