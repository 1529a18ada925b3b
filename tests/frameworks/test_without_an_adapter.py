import os
import signal

import pytest

from shoal.common.job.status import State
from tests.harness import python, shoal
from tests.training.test_everyday import disturb
from tests.training.test_models import check_kind


@pytest.mark.parametrize("framework", ["fsdp2", "accelerate"])
def test_a_script_goes_through_a_resize_and_a_kill(lab, framework):
    trial = lab.start(python("frameworks.py", framework))
    trial.wait_for(lambda: "stepped as 0/1" in trial.log())
    trial.job.scale(2, relative=False, timeout=60)
    trial.wait_for(lambda: "stepped as 1/2" in trial.log())
    os.kill(trial.status().instances[1].pid, signal.SIGKILL)
    trial.wait_for(lambda: trial.log().count("stepped as 1/2") == 2)
    (lab.folder / "stop").touch()
    assert trial.wait().workers == 2


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_framework_that_would_miscount_keeps_its_size(lab, framework):
    trial = lab.start(python("frameworks.py", framework), workers=2, has_range=True)
    trial.wait_for(lambda: "stepped as 1/2" in trial.log())
    for size in (3, 1):
        refusal = shoal("scale", trial.name, "--workers", size)
        assert refusal.returncode == 2
        assert "keeps its 2 workers" in refusal.stderr and "its adapter" in refusal.stderr
    assert "restarting" not in trial.events()
    assert {"trainer": "-m shoal.transformers", "lightning": "ShoalStrategy"}[
        framework
    ] in trial.events()
    os.kill(trial.status().instances[1].pid, signal.SIGTERM)
    trial.wait_for(lambda: trial.log().count("stepped as 1/2") == 2)
    assert shoal("suspend", trial.name).returncode == 0
    assert "keeps its 2 workers" in shoal("resume", trial.name, "--workers", 3).stderr
    assert "stepped as 0/1" not in trial.log()


def test_separate_trainings_are_refused(lab):
    trial = lab.start(python("frameworks.py", "default_lightning"), workers=2)
    message = trial.wait(State.FAILED).message
    assert "separate training" in message and 'strategy="ddp"' in message
    assert "strategy=shoal.lightning.ShoalStrategy(virtual_devices=N)" in message
    assert "restarting" not in trial.events()


@pytest.mark.parametrize("kind", ["hugging_face_streams", "tar_files"])
def test_streams_of_real_libraries(lab, calm, kind):
    disturb(lab, calm, kind)


@pytest.mark.parametrize("kind", ["hugging_face", "hugging_face_stream"])
def test_datasets_of_real_libraries(lab, calm, kind):
    check_kind(lab, calm, kind)
