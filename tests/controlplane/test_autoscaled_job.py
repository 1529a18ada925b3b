"""A real job that sizes itself."""

import json
import os
import signal

import pytest

from tests.acts import expect_size
from tests.harness import python, shoal


def test_it_gives_back_a_group_that_cannot_help_and_one_process_verifies_the_rest(lab, calm):
    """The two processes of one replica take both micro-batches at once."""
    command = python("sharded.py", 2)
    trial = lab.start(command, [expect_size(1, 1)], workers=2, procs=2, shards=2, autoscale=True)
    assert (trial.result(), trial.sizes()) == (calm(command)["hash"], [2, 1])
    assert "autoscale: going to 1 worker: no size up to 1000 shortens a step" in trial.events()
    assert trial.status().autoscale == "on"
    verified = shoal("verify", trial.name)
    assert (verified.returncode, "From step 6 to step 8" in verified.stdout) == (0, True), verified


@pytest.mark.long
def test_it_settles_through_a_change_of_coordinator_and_yields_to_its_user(lab, calm):
    (lab.folder / "home").mkdir()
    (lab.folder / "home/config.yaml").write_text("slots: 3\n")
    trial = lab.start(python("paced.py"), autoscale=True)
    trial.wait_for(lambda: trial.trace("step", size=3), "the trial of three workers")
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    trial.wait_for_event("autoscale: settled on 2 workers")

    def slots():
        return len(json.loads(shoal("top", "-o", "json").stdout)["jobs"][0]["slots"])

    trial.wait_for(lambda: slots() == 2, "the third slot to be given back")
    said = [line for line in trial.events().splitlines() if line.startswith("autoscale: ")]
    assert [line.rpartition(": ")[2] for line in said] == [
        *("trying 2 workers", "keeping more", "trying 3 workers", "more do not pay"),
        "no other size that was tried is better",
    ]
    assert shoal("scale", trial.name, "--workers", 3).returncode == 0
    assert "autoscale: off until the job is resumed" in trial.events()
    steps = len(trial.trace("step", worker=0))
    trial.wait_for(lambda: len(trial.trace("step", worker=0)) > steps + 1, "two more steps")
    (trial.scratch / "stop").touch()
    result, steps = trial.result(), trial.trace("finish")[0]["steps"]
    assert (trial.sizes()[-1], len(trial.pids(0))) == (3, 1)
    assert result == calm(python("paced.py", steps))["hash"]


def test_it_starts_at_its_minimum_and_refuses_an_etjob(lab):
    options = "--dry-run", "--autoscale", "--min-workers=2", "--hosts=node1:4"
    described = shoal("submit", *options, "--", "true").stdout
    assert {"workers: 2", "autoscale: true"} <= set(described.splitlines())
    refused = shoal("submit", "etjob", *options, "--", "torchrun train.py")
    assert (refused.returncode, "cannot size an etjob" in refused.stderr) == (2, True)
