"""A real job that sizes itself."""

import json
import os
import signal

from tests.harness import python, shoal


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
    (lab.folder / "stop").touch()
    result, steps = trial.result(), trial.trace("finish")[0]["steps"]
    assert (trial.sizes()[-1], len(trial.pids(0))) == (3, 1)
    assert result == calm(python("paced.py", steps))["hash"]


def test_it_starts_at_its_minimum_and_refuses_an_etjob(lab):
    options = "--dry-run", "--autoscale", "--min-workers=2", "--hosts=node1:4"
    described = shoal("submit", *options, "--", "true").stdout
    assert {"workers: 2", "autoscale: true"} <= set(described.splitlines())
    refused = shoal("submit", "etjob", *options, "--", "torchrun train.py")
    assert (refused.returncode, "cannot size an etjob" in refused.stderr) == (2, True)
