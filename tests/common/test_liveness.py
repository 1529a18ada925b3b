"""Whether a job lives whose processes are on another host."""

import errno
import os
import time
from pathlib import Path

import pytest

from shoal.common.job.liveness import has_live_processes
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Process, Term


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(tmp_path)
    (tmp_path / "terms").mkdir()
    spec = JobSpec(name="job", command=("true",), working_dir="/", liveness_timeout=100)
    folder.write_record(JobRecord.new(spec))
    folder.write_term(Term(1, "job", holder=Process(1, 0.0, "elsewhere")))
    return folder


def set_age(folder, seconds):
    os.utime(folder.path / "terms/1", (time.time() - seconds,) * 2)


@pytest.mark.parametrize(("age", "lives"), [(0, True), (100, True), (200, False)])
def test_it_lives_until_its_lease_has_long_run_out(folder, age, lives):
    set_age(folder, age)
    assert has_live_processes(folder) is lives


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(("call", "file"), [("stat", "1"), ("read_bytes", "job.json")])
def test_a_file_servers_error_is_not_its_death(folder, monkeypatch, call, file, number):
    set_age(folder, 100)  # So that the record is needed.
    real = getattr(Path, call)

    def failing(path, **options):
        if path.name == file:
            raise OSError(number, os.strerror(number))
        return real(path, **options)

    monkeypatch.setattr(Path, call, failing)
    assert has_live_processes(folder)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_job_without_a_record_ends_with_its_lease(folder, damage):
    set_age(folder, 100)
    damage(folder.path / "job.json")
    assert not has_live_processes(folder)
