"""Slow to import, so not among the quick tests."""

import os
import signal

import pytest

from tests.harness import python


@pytest.mark.parametrize("framework", ["fsdp2", "lightning", "accelerate"])
def test_a_script_goes_through_a_resize_and_a_kill(lab, framework):
    trial = lab.start(python("frameworks.py", framework))
    trial.wait_for(lambda: "stepped as 0/1" in trial.log())
    trial.job.scale(2, relative=False, timeout=60)
    trial.wait_for(lambda: "stepped as 1/2" in trial.log())
    os.kill(trial.status().instances[1].pid, signal.SIGKILL)
    trial.wait_for(lambda: trial.log().count("stepped as 1/2") == 2)
    (lab.folder / "stop").touch()
    assert trial.wait().workers == 2
