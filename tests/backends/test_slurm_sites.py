"""What sites differ in, by the answers that Slurm gives there."""

import errno
import io
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from shoal.api import submitting
from shoal.backends.slurm import commands, gres
from shoal.cli.doctor import slurm as doctor
from shoal.client.folder_job import FolderJob
from shoal.client.request.options import Options
from shoal.common.job.lines import Follower
from shoal.common.job.store import JobFolder
from shoal.errors import UsageError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))


def resolve(*sbatch, **options):
    return submitting.resolve(Options(command=("true",), on="slurm", sbatch=sbatch, **options))[0]


@pytest.mark.parametrize(
    "option",
    [
        *("--gres=gpu:4", "--gres=nvme:9,gpu:a100:3,gpu:v100", "--tres-per-task=cpu=2,gres/gpu=4"),
        *("--gpus-per-node=4", "--gpus-per-task=a100:4", "--gpus=4", "-G4"),
    ],
)
def test_gpus_that_sbatch_is_asked_for_are_used(option):
    spec = resolve(option)
    script = submitting.describe(spec).partition("# Each further")[0]
    assert (spec.gpus, script.count("--gres")) == (4, option.count("--gres"))
    assert ("--mincpus=4" in script, "#SBATCH --cpus-per-task" in script) == (True, False)


@pytest.mark.parametrize(
    ("option", "others", "complaint"),
    [
        ("--gpus=8", {"min_workers": 2}, "may fall unevenly"),
        ("--gpus-per-socket=2", {}, "add --gpus"),
        ("--gpus-per-node=2", {"gpus": 3}, "more than the 2 that --gpus-per-node asks for"),
        ("--exclusive", {"submit_host": "-oPort=1"}, "is not a host"),
    ],
)
def test_an_unclear_request_is_refused(option, others, complaint):
    with pytest.raises(UsageError, match=complaint):
        resolve(option, **others)


def test_a_dry_run_names_the_submit_host():
    assert "through `ssh login1`" in submitting.describe(resolve(submit_host="login1"))


def test_the_gpus_that_each_node_was_given():
    details = """
   JOB_GRES=gpu:v100:6
     Nodes=node[1-2] CPU_IDs=0-1,72-73 Mem=0 GRES=gpu:v100:4(IDX:0-3)
     Nodes=node3 CPU_IDs=0 Mem=0 GRES=gpu(IDX:1,3-4)
     Nodes=node4 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a:1(IDX:0),gpu:b:1(IDX:2)
     Nodes=node5 CPU_IDs=0 Mem=0 GRES=
"""
    assert gres.parse_granted(details) == {"node[1-2]": 4, "node3": 3, "node4": 2, "node5": 0}


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("echo sbatch: error: AssocGrpSubmitJobsLimit >&2", commands.QueueFullError),
        ("echo sbatch: error: QOSGrpSubmitJobsLimit >&2", commands.QueueFullError),
        ("echo sbatch: error: MaxSubmitJobsPerAccount >&2", commands.QueueFullError),
        ("echo Too many simultaneous jobs in queue.", commands.QueueFullError),
        ("echo sbatch: error: QOSMaxWallDurationPerJobLimit >&2", UsageError),
    ],
)
def test_only_a_limit_that_passes_is_waited_out(said, kind):
    with pytest.raises(kind):
        commands.call("sh", "-c", f"{said}; exit 1")


@pytest.mark.parametrize("name", ["MaxSubmit", "temporarily", "a timed out"])
def test_a_name_is_not_taken_for_the_cause(name):
    line = 'echo "sbatch: error: invalid partition specified: ${0#*=}" >&2; exit 1'
    with pytest.raises(UsageError, match=name):
        commands.call("sh", "-c", line, f"--partition={name}")


def test_doctor_reads_a_sites_rules():
    settings = "JobRequeue              = 0\nSLURM_VERSION           = 21.08.5\n"
    assert [f.verdict for f in doctor.judge_settings(settings, Options())] == ["FAILED", "warning"]
    *_, requeueing = doctor.judge_settings(settings, Options(sbatch=("--requeue",)))
    assert requeueing.verdict == "ok"
    partitions = (
        "PartitionName=a AllocNodes=ALL Default=YES GraceTime=0 MaxTime=1:00 PreemptMode=OFF\n"
        "PartitionName=b AllocNodes=ALL Default=NO GraceTime=0 MaxTime=1:00 PreemptMode=CANCEL\n"
    )
    found = doctor.judge_partitions(partitions, Options(preemptible_partition="b"))
    assert [f"{f.verdict} {f.subject[-1]}" for f in found] == ["ok a", "ok b", "warning b"]


def test_a_stale_file_is_opened_again(tmp_path, monkeypatch):
    def stale_once(content):
        answers = [content]

        def read(*_):
            if len(answers) == 1:
                answers.append(None)
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return content

        return read

    follower = Follower(stale_once(io.BytesIO(b"a\n")))
    assert [*follower.read(), *follower.read()] == [b"a"]
    monkeypatch.setattr(Path, "read_bytes", stale_once(b"7"))
    assert JobFolder(tmp_path).read("status.json", int) == 7


def test_a_network_file_system_is_polled_gently(tmp_path, monkeypatch):
    points = [("/", "ext4"), (f"{tmp_path}/far", "autofs"), (f"{tmp_path}/far", "nfs4")]
    mounts = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in points]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    jobs = [FolderJob(JobFolder(tmp_path / place / "job")) for place in ("far", "farther")]
    assert [job.poll_interval for job in jobs] == [1, 0.05]
