"""A node's own copy of a job's folder."""

import os

from shoal.common.control.messages import Heartbeat, Welcome
from shoal.common.job import processes
from shoal.common.job.liveness import has_live_processes
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Term
from shoal.compat.mirror import Mirror


def test_heartbeats_show_it_alive_outside_the_nodes_container(tmp_path, monkeypatch):
    spec, term = JobSpec(name="job", command=("true",), working_dir="/"), Term(1, "job")
    folder, status = JobFolder(tmp_path / "job"), JobStatus.first(spec, "out")
    folder.create(JobRecord.new(spec), status, term)
    mirror = Mirror(folder, Welcome(1, term, "another"), attempt=1)
    monkeypatch.setattr(processes, "is_here", lambda _: False)
    os.utime(folder.path / "terms/1", (0, 0))
    assert not has_live_processes(folder)
    mirror.reflect(Heartbeat(status))
    assert has_live_processes(folder)
