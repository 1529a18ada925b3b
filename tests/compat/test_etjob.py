"""Arena's etjob: a command that runs once, and starts programs on the job's workers."""

import json
import os
import re
import signal
import sys

import pytest

from shoal.client.folder_job import FolderJob
from shoal.common.job.status import State
from tests.harness import EXAMPLES, Trial, shoal, wait_until

SHOW = "sh -c 'echo $RANK/$WORLD_SIZE $SHOAL_WORKER $PHASE'"
WAIT = "sh -c 'echo up $RANK; until [ -e stop ]; do sleep 0.05; done'"


def ok(*arguments):
    result = shoal(*arguments)
    assert result.returncode == 0, result.stderr
    return result


def submit(lab, line, *options):
    ok("submit", "etjob", "--name=job", "--liveness-timeout=60", *options, line)
    return Trial(FolderJob.find("job"), lab.folder)


def test_arenas_walk_through(lab, monkeypatch):
    monkeypatch.setenv("SHOAL_CPU_SLOTS", "1")
    command = f"""horovodrun
        --verbose --log-level=DEBUG
        -np $((${{workers}}*${{gpus}}))
        --min-np $((${{minWorkers}}*${{gpus}}))
        --max-np $((${{maxWorkers}}*${{gpus}}))
        --start-timeout 100 --elastic-timeout 1000
        --host-discovery-script /usr/local/bin/discover_hosts.sh
        {sys.executable} {EXAMPLES}/horovod_benchmark.py
        --num-iters=10000 --num-warmup-batches=0 --batch-size=2"""
    sizes = "--gpus=1", "--workers=3", "--max-workers=9", "--min-workers=1"
    place = "--image=horovod:0.20", f"--working-dir={EXAMPLES}", "--liveness-timeout=60"
    assert "--image: ignored" in ok("submit", "etjob", "--name=job", *sizes, *place, command).stderr
    trial = Trial(FolderJob.find("job"), lab.folder)

    def expect(size):
        line = rf"\[0\]<stdout>:Iter #\d+: [\d.]+ img/sec on each of {size}\n$"
        trial.wait_for(lambda: re.search(line, ok("logs", "job", "--tail", 10).stdout))
        instances = json.loads(ok("get", "job", "--type", "etjob", "-o", "json").stdout)[
            "instances"
        ]
        expected = ["job-launcher", *(f"job-worker-{index}" for index in range(size))]
        assert [(i["name"], i["status"]) for i in instances] == [(n, "RUNNING") for n in expected]

    expect(3)
    assert re.search(r"job +RUNNING +3", ok("list").stdout)
    ok("scaleout", "etjob", "--name=job", "--count=1", "--timeout=1m")
    expect(4)
    ok("scalein", "etjob", "--name=job", "--count=1", "--timeout=1m")
    expect(3)
    iterations = list(map(int, re.findall(r"Iter #(\d+)", trial.log())))
    assert iterations == list(range(len(iterations)))
    assert "<stderr>" not in trial.log()
    ok("suspend", "job")
    assert len(list(trial.job.folder.output.glob("horovod-commit-*.pt"))) == 1


def test_each_launcher_uses_the_jobs_own_workers(lab):
    line = (
        f"echo once; export PHASE=a; horovodrun -np 4 {SHOW} >piped && "
        f"PHASE=b torchrun --nproc-per-node=1 --no-python {SHOW} && PHASE=c ddlrun {SHOW}"
    )
    trial = submit(lab, line, "--workers=2")
    trial.wait()
    assert trial.log().count("[launcher] once") == 1
    expected = [f"[{r}]<stdout>:{r}/4 job-worker-{r // 2} a" for r in range(4)]
    assert sorted((lab.folder / "piped").read_text().splitlines()) == expected
    for phase in "bc":
        assert f"[worker-1] 1/2 job-worker-1 {phase}" in trial.log()


def test_an_activated_environment_lends_its_python_and_not_its_torchrun(lab):
    (lab.folder / "env").mkdir()
    for name in ("torchrun", "python"):
        (lab.folder / "env" / name).write_text(f"#!/bin/sh\necho its {name} on $SHOAL_WORKER")
        (lab.folder / "env" / name).chmod(0o700)
    trial = submit(lab, "export PATH=$PWD/env:$PATH; touch a.py; torchrun a.py", "--workers=2")
    trial.wait()
    assert "its python on job-worker-1" in trial.log()


@pytest.mark.parametrize(
    ("line", "state", "code", "cause"),
    [
        ("horovodrun -np 1 sh -c 'exit 9'", State.FAILED, 9, "worker-0 exited with status 9"),
        ("horovodrun -np 1 false || true", State.SUCCEEDED, 0, ""),
        ("horovodrun -np 3 true", State.FAILED, 1, "3 processes do not fit job job"),
        ("no-such-command", State.FAILED, 127, "not found"),
    ],
)
def test_the_commands_status_is_the_jobs(lab, line, state, code, cause):
    status = submit(lab, line, "--procs=2").wait(state)
    assert (status.exit_code, cause in status.message) == (code, True), status.message


@pytest.mark.parametrize("line", [f"horovodrun -np 1 {WAIT}", f"RANK=0 {WAIT}"])
def test_suspending_does_not_run_the_rest_of_the_command(lab, line):
    trial = submit(lab, f"{line}; touch published")
    trial.wait_for(lambda: "up 0" in trial.log())
    ok("suspend", "job")
    wait_until(lambda: not lab.processes(), "all its processes to end")
    assert (trial.status().status, (lab.folder / "published").exists()) == (State.SUSPENDED, False)
    (lab.folder / "stop").touch()
    ok("resume", "job")
    trial.wait()
    assert (lab.folder / "published").exists()


def test_a_job_that_has_shrunk_can_be_resumed(lab):
    trial = submit(lab, f"horovodrun -np $workers --min-np $minWorkers {WAIT}", "--workers=2")
    trial.wait_for(lambda: "up 1" in trial.log())
    ok("scalein", "etjob", "--name=job", "--count=1", "--timeout=1m")
    ok("suspend", "job")
    wait_until(lambda: not lab.processes(), "all its processes to end")
    (lab.folder / "stop").touch()
    ok("resume", "job")
    trial.wait()
    assert trial.log().count("up 1") == 1


def test_the_command_outlives_a_coordinator(lab):
    trial = submit(lab, f"horovodrun -np 1 {WAIT} && echo after")
    trial.wait_for(lambda: "up 0" in trial.log())
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    trial.wait_for_event("a new one took over")
    (lab.folder / "stop").touch()
    trial.wait()
    assert (trial.log().count("up 0"), trial.log().count("[launcher] after")) == (1, 1)


def test_a_command_that_calls_a_launcher_runs_once_without_the_word_etjob(lab):
    result = ok("run", "--workers=2", "--", "horovodrun", "-np", 2, "sh", "-c", "echo 'a  b'")
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:a  b", "[1]<stdout>:a  b"]
