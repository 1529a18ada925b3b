"""The queue's backend and the core, through faults that the test cluster cannot be made to have."""

import asyncio
import errno
import subprocess
from types import SimpleNamespace

import pytest

from shoal.backends.base import Ended
from shoal.backends.slurm import commands, queue
from shoal.backends.slurm.scripts import job_name
from shoal.common.control.messages import ReplicaReport, WorkerReport
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process, Term, WorkerRecord
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.roster import back_off
from tests.harness import PATIENCE

SPEC = JobSpec(name="job", command=("true",), working_dir="/", max_workers=4)
RECORD = SimpleNamespace(spec=SPEC, token="token")
RUNNING = f"7|{job_name(RECORD)}|RUNNING|UNLIMITED|UNLIMITED|N/A|0|None|\n".encode()


@pytest.fixture
def news_until_a_worker_ends(tmp_path, monkeypatch):
    """Of Slurm job 7, in which only the first of two tasks has called the coordinator."""
    monkeypatch.setattr(queue, "_TIME_TO_FOLLOW", 0)
    monkeypatch.setattr(queue, "_SHORTEST_INTERVAL", 0.01)
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/7.log").write_text("shoal: no GPU here\nsrun: error: task 1\n")
    workers = (
        WorkerRecord(0, 1, Process(1, 1.0, "m"), allocation="7"),
        WorkerRecord(1, 2, allocation="7"),
    )

    async def follow(errors):
        def run(command, **_):
            if errors:
                raise errors.pop()
            return subprocess.CompletedProcess(command, 0, RUNNING, b"")

        monkeypatch.setattr(commands.subprocess, "run", run)
        backend, news = queue.QueueBackend(JobFolder(tmp_path), RECORD, (), workers), []
        async with asyncio.timeout(PATIENCE):
            while not any(isinstance(item, Ended) for item in news):
                await asyncio.sleep(0.01)
                news += backend.poll()
        await backend.close()
        return news

    return lambda *errors: asyncio.run(follow(list(errors)))


def test_a_task_that_never_calls_is_given_up_with_its_last_words(news_until_a_worker_ends):
    ended = {(n.worker.index, n.explanation) for n in news_until_a_worker_ends()[1:]}
    assert ended == {(1, "never started, though the rest of Slurm job 7 did (no GPU here)")}


def test_calls_go_on_after_one_that_could_not_start(news_until_a_worker_ends):
    news = news_until_a_worker_ends(OSError(errno.EAGAIN, "Try later"))
    assert "warning: waiting for Slurm: cannot run squeue: [Errno 11] Try later" in news


def core_with(size, connected):
    core, workers = Membership(SPEC), tuple(WorkerRecord(n, n + 1) for n in range(size))
    core.inherit(Term(1, "job", workers=workers, wanted=size), 0)
    for index in connected:
        core.on_report(WorkerReport(index, index + 1, 1, (ReplicaReport(),)), 0)
    return core


@pytest.mark.parametrize(("connected", "kept"), [((0, 1, 2), 2), ((0, 1), 0)])
def test_a_smaller_job_keeps_the_worker_that_is_not_preemptible_once_it_runs(connected, kept):
    core = core_with(3, connected)
    core.preemptible = {1, 2}
    core.scale(1)
    assert [worker.index for worker in core.workers.lasting] == [kept]


def test_a_worker_that_backs_off_is_no_successor():
    core = core_with(1, ())
    assert core.has_a_successor
    core.on_agent_gone(0, 1, 0, "was rejected")
    assert (len(core.workers.staying), core.has_a_successor) == (1, False)


def test_a_worker_that_cannot_start_is_queued_ever_less_often():
    assert [back_off(crashes, is_queued=True) for crashes in (1, 2, 9, 99)] == [0, 0.5, 64, 900]
