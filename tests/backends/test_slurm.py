import math
import shlex

import pytest

from shoal.backends.base import Cancelled, Ended, Expiring, Recalled, Refill
from shoal.backends.slurm import allocation, commands, job_states
from shoal.backends.slurm.allocation import Node
from shoal.common.job.term import Process, WorkerRecord
from tests.harness import shoal

WORKER = WorkerRecord(0, 1, Process(1, 1.0, "m"), allocation="7")


def job(state, left="20:00:00", preempted="N/A"):
    (parsed,) = commands.parse_jobs(
        "1|a|b|RUNNING|1:00|1:00|N/A|0|None|\n"
        f"7 |n |{state} |{left}|1-00:00:00|{preempted}|1|a, b|\n"
    )
    return parsed


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0:07", 7),
        ("1:02:03", 3723),
        ("2-00:00:01", 172_801),
        ("UNLIMITED", math.inf),
        ("INVALID", 0),
    ],
)
def test_times(text, seconds):
    assert commands.parse_time(text) == seconds


@pytest.mark.parametrize(
    ("state", "left", "expected"),
    [
        ("RUNNING", "6:00:01", []),
        ("RUNNING", "6:00:00", [Expiring, Refill]),
        ("RUNNING", "5:00", [Expiring, Refill, Recalled]),
        ("SUSPENDED", "5:00", []),
        ("PENDING", "1-00:00:00", [Ended]),
        ("NODE_FAIL", "9:00:00", [Ended]),
        ("CANCELLED", "9:00:00", [Cancelled]),
    ],
)
def test_what_a_jobs_state_means(state, left, expected):
    assert list(map(type, job_states.judge(WORKER, job(state, left)))) == expected


def test_a_signalled_worker_is_replaced_unless_it_was_cancelled():
    jobs = [job("COMPLETING"), job("CANCELLED"), job("COMPLETING", preempted="2030-01-01T00:00:00")]
    jobs += [job("COMPLETING", "INVALID"), job("RUNNING"), job("PENDING")]
    assert list(map(job_states.was_cancelled, jobs)) == [True, True, False, False, False, False]
    assert [job_states.was_cancelled(jobs[0], before) for before in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("tasks", "gpus", "asked", "expected"),
    [
        ("4(x2)", (4, 4), (None, None, None), ([4, 4], 4, None)),
        ("1(x2)", (4, 2), (None, None, None), ([4, 2], 2, None)),
        ("1(x2)", (4, 4), (None, None, 3), ([4, 4], 1, None)),
        ("3,2", (4, 4), (0, None, None), ([3, 2], 0, 1)),
        ("1(x2)", (0, 0), (None, None, 3), ([2, 2], 0, 1)),
        ("1(x2)", (0, 0), (None, 8, None), ([8, 8], 0, 8)),
    ],
)
def test_dividing_an_allocation(tasks, gpus, asked, expected):
    nodes = list(map(Node, "ab", allocation.expand_counts(tasks), gpus))
    hosts, *sizes = allocation.divide(nodes, *asked)
    assert ([host.slots for host in hosts], *sizes) == expected


def test_a_dry_run_prints_the_scripts_and_needs_no_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    line = "submit --dry-run --min-workers 2 --gpus 4 --cpu 7500m --memory 1Gi"
    line += " --qos a --preemptible-qos b --time 1h30m"
    minimum, further = shoal(*shlex.split(line), "true").stdout.split("# Each further")
    for option in ("--nodes=2", "--gres=gpu:4", "--cpus-per-task=8", "--mem=1024M", "--time=90"):
        assert f"#SBATCH {option}\n" in minimum
    assert ("--qos=b" in minimum, "--qos=b" in further, "--nodes=1" in further) == (
        False,
        True,
        True,
    )
    assert not list(tmp_path.iterdir())
