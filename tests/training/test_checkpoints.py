"""Past the loss of every worker."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from shoal.common.checkpoint_format import layout
from shoal.common.job.status import State
from shoal.training.checkpoint.saver import Saver
from shoal.training.checkpoint.store import CheckpointStore
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.replica.link import Link
from shoal.training.state.tracked import TrackedState
from tests import forks
from tests.acts import gate, kill, lag, send, suspend
from tests.harness import python, shoal, wait_until

CLASSIFIER = python("classifier.py")
FREQUENT = python("classifier.py", "--checkpoint-every", 3)
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def checkpoints(output_dir):
    return sorted(path.parent for path in Path(output_dir).glob("checkpoints/*/manifest.json"))


def saved_steps(output_dir):
    return [int(path.name.split("-")[1]) for path in checkpoints(output_dir)]


@pytest.fixture
def out(lab):
    return str(lab.folder / "out")


@pytest.fixture
def suspended(lab, out):
    """An output folder with the checkpoints of steps 6, 9 and 11."""
    lab.start(FREQUENT, [suspend(10)], output_dir=out).wait(State.SUSPENDED)
    assert saved_steps(out) == [6, 9, 11]
    return out


def test_suspend_then_resume_at_another_size(lab, calm):
    trial = lab.start(python("classifier.py", "--loaders", 1), [suspend(8)], workers=3)
    status = trial.wait(State.SUSPENDED)
    assert (status.step, status.exit_code, saved_steps(status.output_dir)) == (9, 75, [9])
    assert not trial.trace("finish")
    assert shoal("resume", trial.name, "--workers", 2).returncode == 0
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 9" in trial.events()
    assert trial.sizes() == [3, 2]
    assert [entry["loss"] for entry in trial.trace("step", rank=0)] == calm(CLASSIFIER)["losses"]


@pytest.mark.parametrize("kind", ["warm_up_then_fine_tune", "early_stopping", "stream"])
def test_resuming_in_a_later_call_or_a_stream(lab, calm, out, kind):
    command = python("zoo.py", kind)
    lab.start(command, [suspend(10)], output_dir=out).wait(State.SUSPENDED)
    for _ in ("to finish", "to run the ending again"):
        assert lab.start(command, workers=2, output_dir=out).result() == calm(command)["hash"]


def test_a_break_ends_the_loop_for_good(lab, out):
    command = lab.script(
        "import torch, rig, tqdm\n"
        "run = rig.join()\n"
        "run.track(model=torch.nn.Linear(1, 1))\n"
        "for step in tqdm.tqdm(run.steps(range(99), batch_size=1, global_batch_size=1)):\n"
        "    print('step', step.index)\n"
        "    if step.index == 4: break\n"
    )
    lab.start(command, output_dir=out).wait()
    assert saved_steps(out) == [5]
    again = lab.start(command, output_dir=out)
    again.wait()
    assert "] step" not in again.log()


def test_killing_everything_ten_times_over(lab, calm, out):
    program = python("classifier.py", "--epochs", 40, "--checkpoint-every", 2)
    chance = random.Random(0)

    def start():
        options = ["--name", "again", "--workers", chance.choice("123"), "--output-dir", out]
        command = forks.command("shoal", "run", *options, "--", *program)
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    trace = lab.folder / "trace"
    trace.touch()
    for _ in range(10):
        lines = trace.read_text().count("\n") + chance.randrange(1, 16)
        foreground = start()
        wait_until(lambda: trace.read_text().count("\n") >= lines or foreground.poll())  # noqa: B023
        assert foreground.poll() is None
        while doomed := lab.processes():
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        foreground.wait()
    assert "all its processes died" in shoal("get", "again").stdout
    assert saved_steps(out)
    assert start().wait() == 0
    last = json.loads(trace.read_text().splitlines()[-1])
    logged = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    expected = calm(program)
    assert last["hash"] == expected["hash"]
    assert logged == [{"loss": loss, "step": step} for step, loss in enumerate(expected["losses"])]


def test_the_weights_open_in_plain_pytorch(lab):
    trial = lab.start(CLASSIFIER)
    trial.wait()
    result = shoal("download", trial.name, "--out-dir", "got")
    folder = Path(result.stdout.strip())
    saved = torch.load(folder / "model.pt", map_location="cpu")
    opened = safetensors.torch.load_file(folder / "model.safetensors")
    assert opened.keys() == saved.keys()
    assert all(torch.equal(opened[key], saved[key]) for key in saved)
    assert saved_steps(folder) == [20]
    assert "succeeded" in (folder / "job.log").read_text()
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 20


def test_checkpoints_by_time(lab, out):
    lab.start(python("classifier.py", "--checkpoint-every", "0.001ms"), output_dir=out).wait()
    assert len(saved_steps(out)) > 1


def test_a_kill_in_the_middle_of_a_write(lab, calm, suspended):
    trial = lab.start(FREQUENT, [kill(None, None, "saving", after=10)], output_dir=suspended)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.events().count("resuming from the checkpoint of step 11") == 2
    assert saved_steps(suspended) == [15, 18, 20]
    assert sorted(Path(suspended, "checkpoints").iterdir()) == checkpoints(suspended)


def test_another_replicas_draft_is_no_reason_not_to_save(out):
    def save_as_a_new_replica():
        (listener := Link()).report_saving = pytest.fail
        saver = Saver(CheckpointStore(out), listener)
        job = JobState(TrackedState(torch.device("cpu")), "", pytest.fail)
        job.progress.step = 5
        CheckpointManager(job, saver, None, Link()).save_unless_another_has()
        return saver.saved == (5, 0)

    draft = Path(out, layout.FOLDER, layout.Entry.new(0, (5, 0)).folder)
    draft.mkdir(parents=True)
    (draft / layout.DRAFT).touch()
    assert not CheckpointStore(out).holds((5, 0))
    assert [save_as_a_new_replica(), save_as_a_new_replica()] == [True, False]
    assert saved_steps(out) == [5]
    assert (CheckpointStore(out).holds((5, 0)), CheckpointStore(out).holds((5, 1))) == (True, False)


def test_a_damaged_checkpoint_is_named_and_passed_over(lab, calm, suspended):
    weights = checkpoints(suspended)[-1] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    trial = lab.start(FREQUENT, workers=2, output_dir=suspended)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "model.safetensors is truncated" in trial.events()
    assert "resuming from the checkpoint of step 9" in trial.events()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--width", 8), "model.0.weight is float32[8, 12] in this script, but float32[32, 12]"),
        (("--batch-size", 7), "batch_size is 7 in this script, but 4 in the checkpoint"),
        (("--data-seed", 2), "the datasets differ"),
    ],
)
def test_a_checkpoint_of_another_script_is_refused_and_kept(lab, suspended, arguments, cause):
    before = checkpoints(suspended)
    trial = lab.start(python("classifier.py", *arguments), workers=2, output_dir=suspended)
    assert cause in trial.wait(State.FAILED).message
    assert checkpoints(suspended) == before


def test_two_jobs_cannot_share_a_folder(lab, out):
    first = lab.start(CLASSIFIER, [gate("seen", step=1)], output_dir=out)
    second = shoal("submit", "--name", "second", "--output-dir", "./out/", "--", *CLASSIFIER)
    assert (second.returncode, f"job {first.name} is writing to" in second.stderr) == (2, True)
    assert "second" not in shoal("list").stdout
    first.open_gate("seen")
    first.wait()


def test_a_slow_save_is_waited_for_and_the_status_means_preempted(lab):
    acts = [send(signal.SIGTERM, 6, 0, whom="both"), gate("disk", "saving")]
    trial = lab.start(CLASSIFIER, acts, liveness_timeout=3.0)
    trial.wait_for_act("gate")
    os.kill(trial.trace("act")[0]["pid"], signal.SIGTERM)  # Schedulers repeat themselves.
    assert shoal("wait", trial.name, "--timeout", "4s").returncode == 1
    trial.open_gate("disk")
    assert shoal("wait", trial.name).returncode == 75
    assert saved_steps(trial.job.folder.output) == [7]


@pytest.mark.parametrize("whom", ["launcher", "everyone"])
def test_a_warning_signal_stops_all_on_one_step_with_one_checkpoint(lab, whom):
    acts = [{"do": "meet", "at": "step", "step": 6, "always": True}]
    trial = lab.start(python("classifier.py", "--loaders", 1), acts, workers=3)
    trial.wait_for(lambda: len(trial.trace("act")) == 3)
    os.kill(trial.status().instances[0].pid, signal.SIGUSR1)
    for process in lab.processes() if whom == "everyone" else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR1)
    trial.wait(State.SUSPENDED)
    assert {trial.trace("step", worker=worker)[-1]["step"] for worker in range(3)} == {6}
    assert saved_steps(trial.job.folder.output) == [7]


def test_a_replica_that_misses_the_vote_to_stop_does_not_save_again(lab):
    trial = lab.start(CLASSIFIER, [suspend(6), lag("stopping")], workers=3)
    trial.wait(State.SUSPENDED)
    assert trial.trace("act", do="lag")
    assert saved_steps(trial.job.folder.output) == [7]


def test_a_replica_that_misses_the_last_vote_does_not_lead_a_second_ending(lab, calm):
    trial = lab.start(CLASSIFIER, [lag("last commit")], workers=3)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.trace("act", do="lag")
    assert (len(trial.trace("finish", leader=True)), saved_steps(trial.job.folder.output)) == (
        1,
        [20],
    )


def test_a_departure_does_not_run_what_follows_the_script(lab):
    line = " ".join(CLASSIFIER) + " && touch published"
    acts = json.dumps([suspend(3)])
    assert shoal("run", "--env", f"ACTS={acts}", line).returncode == 75
    assert not (lab.folder / "published").exists()


def test_a_script_with_no_launcher_saves_on_sigterm_and_resumes(lab, calm, out, warm_python):
    acts = json.dumps([send(signal.SIGTERM, 6, 0)])
    (alone,) = warm_python.run(CLASSIFIER, {"ACTS": acts, "SHOAL_OUTPUT_DIR": out})
    assert alone.returncode == 75
    trial = lab.start(CLASSIFIER, workers=2, output_dir=out)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.trace("step")[0]["step"] == 7


def test_format_1_resumes(lab, out):
    shutil.copytree(FORMAT_1, out)
    trial = lab.start(python("counting.py"), workers=2, output_dir=out)
    trial.wait()
    assert trial.trace("step")[0]["step"] == 5
    fresh = lab.start(python("counting.py"))
    assert trial.result() == fresh.result()


def test_download_passes_over_damaged_weights(lab, suspended):
    *_, whole, newest = checkpoints(suspended)
    (newest / "model.safetensors").write_bytes(b"cut")
    result = shoal("download", "job-0", "--out-dir", "got")
    assert f"{newest.name} is damaged" in result.stderr
    got = Path(result.stdout.strip(), "model.safetensors")
    assert got.read_bytes() == (whole / "model.safetensors").read_bytes()


def test_a_signal_to_a_replica_that_is_waiting_for_orders(lab):
    trial = lab.start(python("classifier.py"), [{"do": "meet", "at": "step", "step": 4}])
    replica = psutil.Process(trial.wait_for_act("meet")["pid"])
    trial.wait_for(lambda: replica.status() == psutil.STATUS_SLEEPING)
    replica.terminate()
    assert saved_steps(trial.wait(State.SUSPENDED).output_dir) == [5]
    assert "raised" not in trial.events()
