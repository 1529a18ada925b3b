"""Jobs that share this machine's slots."""

import json
import os
import signal
import subprocess

import pytest

from shoal.common.job.status import State
from tests import forks
from tests.acts import expect_size, gate
from tests.harness import python, shoal, wait_until

CLASSIFIER = python("classifier.py")
HOLD = (
    "sh",
    "-c",
    'echo "on $CUDA_VISIBLE_DEVICES"; until [ -e "$SHOAL_JOB.stop" ]; do sleep 0.05; done',
)


@pytest.fixture
def pool(lab):
    (lab.folder / "home").mkdir()
    (lab.folder / "home/config.yaml").write_text("slots: 4\n")
    return lab


def holdings():
    return {
        job["job"]: job["slots"] for job in json.loads(shoal("top", "-o", "json").stdout)["jobs"]
    }


def release(lab, name):
    (lab.folder / f"{name}.stop").touch()


def test_a_job_takes_all_gives_half_and_takes_it_back(pool, calm):
    expected = calm(CLASSIFIER)["hash"]
    acts = [
        expect_size(0, 4),
        *(gate("alone", step=3, rank=0), expect_size(4, 2)),
        *(gate("shared", step=8, rank=0), expect_size(9, 4)),
    ]
    first = pool.start(CLASSIFIER, acts, workers=4, max_workers=4, is_dynamic=True)
    first.wait_for(lambda: first.trace("act", do="gate", step=3))
    assert "has no size to set" in shoal("scalein", "--name", first.name).stderr
    second = pool.start(HOLD, workers=4, max_workers=4, is_dynamic=True)
    first.open_gate("alone")
    second.wait_for(lambda: second.log().count("] on") == 2, "the second job to run")
    assert [len(slots) for slots in holdings().values()] == [2, 2]
    release(pool, second.name)
    second.wait()
    first.open_gate("shared")
    assert first.result() == expected
    steps = first.trace("step", worker=0)
    assert [entry["step"] for entry in steps] == list(range(20))
    assert [steps[step]["size"] for step in (2, 7, 19)] == [4, 2, 4]
    assert holdings() == {}


def test_a_higher_priority_takes_even_the_minimum_and_no_step_is_lost(pool, calm):
    expected = calm(CLASSIFIER)["hash"]
    acts = [gate("hold", step=3, rank=0), {"do": "meet", "at": "stepped", "step": 3, "rank": 0}]
    low = pool.start(CLASSIFIER, acts, workers=1, max_workers=1, is_dynamic=True)
    low.wait_for_act("gate")
    high = pool.start(HOLD, workers=4, priority=1)
    low.open_gate("hold")
    low.wait_for(lambda: f"{high.name} holds 4" in low.status().message, "the reason")
    assert low.status().status is State.PENDING
    release(pool, high.name)
    assert low.result() == expected
    assert [entry["step"] for entry in low.trace("step")] == list(range(20))


def test_no_device_is_given_twice_in_a_race_or_a_crash(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    submit = forks.command("shoal", "submit", "--gpus=1", "--liveness-timeout=60")
    racers = [subprocess.Popen([*submit, f"--name={name}", "--", *HOLD]) for name in "abcd"]
    assert [racer.wait() for racer in racers] == [0] * 4

    def devices():
        logs = {name: shoal("logs", name).stdout for name in "abcd"}
        return {name: text.split("] on ")[1][0] for name, text in logs.items() if "] on " in text}

    running = wait_until(lambda: len(found := devices()) == 3 and found, "three jobs to run")
    assert sorted(running.values()) == ["5", "6", "7"]
    (waiting,), (victim, *_) = set("abcd") - running.keys(), running
    status = json.loads(shoal("get", waiting, "-o", "json").stdout)
    assert status["status"] == "PENDING" and f"{victim} holds 1" in status["message"]
    os.kill(
        json.loads(shoal("get", victim, "-o", "json").stdout)["instances"][0]["pid"], signal.SIGKILL
    )
    wait_until(lambda: "took over" in shoal("logs", victim).stdout, "a new coordinator")
    assert devices() == running and holdings()[victim][0].endswith(f":{running[victim]}")
    release(lab, victim)
    assert wait_until(lambda: devices().get(waiting), "the last job to run") == running[victim]


def test_a_fixed_size_is_kept_and_one_past_the_pool_is_refused(pool):
    kept = pool.start(HOLD, workers=3)
    kept.wait_for(lambda: kept.log().count("] on") == 3)
    urgent = pool.start(HOLD, workers=2, priority=9)
    urgent.wait_for(lambda: "waiting for 2 slots of the pool's 4" in urgent.status().message)
    assert [len(slots) for slots in holdings().values()] == [0, 3]
    assert "pool has 4" in shoal("submit", "--workers=5", "true").stderr
    kept.job.delete()
    urgent.wait_for(lambda: urgent.log().count("] on") == 2)
