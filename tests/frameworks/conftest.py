import json
import signal

import pytest

from shoal.common.job.status import State
from tests.acts import expect_size, kill, scale, send, suspend
from tests.frameworks import template as with_frameworks
from tests.harness import environment_of_jobs, start_template
from tests.training.test_everyday import without_acts


@pytest.fixture(scope="session")
def template():
    with environment_of_jobs() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        shared = start_template(with_frameworks)
        yield shared
    shared.stop()


def metrics_of(trial):
    lines = (trial.job.folder.output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def resume(trial):
    """With two workers, and no more acts."""
    trial.wait(State.SUSPENDED)
    trial.job.folder.write_record(without_acts(trial.job.folder.read_record()))
    trial.job.resume(2)


@pytest.fixture
def finish(lab):
    """Runs a command undisturbed, and returns its leader's last record."""

    def finish(command, **options):
        trial = lab.start(command, **options)
        trial.wait()
        return trial.trace("finish", leader=True)[-1]

    return finish


@pytest.fixture
def disturb(lab):
    """From 1 worker to 3 and to 2, with four leaders in turn, and then through a suspension.
    The program writes a checkpoint in its step 5. Returns the calm job, and the disturbed one."""

    def disturb(command):
        calm = lab.start(command)
        acts = [scale(1, 3), kill(3, 0), kill(5, 0, at="writing"), send(signal.SIGTERM, 8, 0)]
        trial = lab.start(command, [*acts, expect_size(8, 2), suspend(10)])
        trial.wait(State.SUSPENDED)
        assert len(trial.trace("act", do="signal")) == 3
        assert len(trial.trace("start")) == 3 + 2, "a survivor was restarted"
        assert trial.sizes() == [1, 3, 2, 3, 2]
        assert len({entry["pid"] for entry in trial.trace("step", rank=0)}) == 4
        assert "resuming" not in trial.events()
        resume(trial)
        assert trial.result() == calm.result()
        ours, theirs = (job.trace("finish", leader=True)[-1] for job in (trial, calm))
        assert ours["facts"] == theirs["facts"]
        losses = [(line["step"], line["loss"]) for line in metrics_of(trial) if "loss" in line]
        assert losses == [
            (line["step"], line["loss"]) for line in metrics_of(calm) if "loss" in line
        ]
        assert [step for step, _ in losses] == list(range(trial.status().step))
        assert trial.status().loss == losses[-1][1]
        return calm, trial

    return disturb
