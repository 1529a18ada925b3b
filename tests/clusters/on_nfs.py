"""Run by `test_nfs.py` in the machine of `nfs-testbed.sh`, with `tmp_path` on NFS."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from shoal.client.folder_job import FolderJob
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.layout import Entry
from shoal.common.job import output, saved
from shoal.common.job.lines import Follower
from shoal.common.job.status import State
from shoal.common.job.store import JobFolder
from tests.acts import gate, kill, suspend
from tests.harness import python, running, shoal, wait_until

NEVER_LATE = {"liveness_timeout": 600.0}
"""The machine is emulated, and slow."""


def there(path):
    """The same file, as another host sees it."""
    return Path("/run/there") / path.relative_to("/run/here")


def shoal_there(*arguments):
    """A command on another host, which sees neither this one's caches nor its processes."""
    own = "unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"
    move = 'mount --bind /run/there /run/here && hostname other && cd "$PWD" && exec "$@"'
    return [*own, "sh", "-c", move, "-", sys.executable, "-m", "shoal", *arguments]


def replace_there(path, content):
    there(path).with_name("new").write_bytes(content)
    there(path).with_name("new").replace(there(path))


def is_stale(fd):
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        os.pread(fd, 1, 0)
    except OSError as error:
        return error.errno == errno.ESTALE
    return False


@pytest.fixture
def goes_stale(tmp_path, monkeypatch):
    """A file that another host replaces between its first opening here, and the reading."""
    path, real_open = tmp_path / "file", Path.open
    there(path).write_bytes(b"1\n")

    def open_and_lose(self, *arguments, **options):
        monkeypatch.setattr(Path, "open", real_open)
        file = real_open(self, *arguments, **options)
        replace_there(path, b"2\n")
        wait_until(lambda: is_stale(file.fileno()), "the server to let go of the file")
        return file

    monkeypatch.setattr(Path, "open", open_and_lose)
    return path


class TestAStaleFile:
    """Only in version 3. Later ones keep an open file on the server."""

    def test_fails_a_plain_reader(self, goes_stale):
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ESTALE):
            goes_stale.read_bytes()

    def test_is_opened_again_by_the_job_store(self, goes_stale):
        assert JobFolder(goes_stale.parent).read(goes_stale.name, int) == 2

    def test_is_opened_again_by_a_follower(self, goes_stale):
        follower = Follower(lambda: goes_stale.open("rb"))
        assert [*follower.read(), *follower.read()] == [b"2"]


def test_it_is_polled_gently(tmp_path):
    jobs = (FolderJob(JobFolder(place / "job")) for place in (tmp_path, Path("/run/tmp")))
    assert [job.poll_interval for job in jobs] == [1, 0.05]


def test_another_host_cannot_claim_an_output_in_use(tmp_path):
    """Not in version 3, for which the second client has no lock daemon."""
    assert output.claim(str(tmp_path), "first") is not None
    with pytest.raises(output.InUseError, match="first"):
        output.claim(str(there(tmp_path)), "second")


def test_a_host_that_saw_a_draft_sees_the_checkpoint_at_once(tmp_path):
    catalog, entry = Catalog(fsspec.filesystem("file"), str(there(tmp_path))), Entry.new(0, (7, 0))
    with catalog.adding(entry):
        assert saved.furthest_in(tmp_path) is None
        catalog.commit(entry, b"{}")
    assert saved.furthest_in(tmp_path) == (7, 0)


@pytest.mark.parametrize("by_reading", [False, True])
def test_a_host_that_missed_a_job_finds_it_at_once(tmp_path, by_reading):
    folder = JobFolder(tmp_path / "job")
    assert not folder.exists()
    there(folder.path).mkdir()
    there(folder.path / "file").write_text("1")
    assert folder.read("file", int) if by_reading else folder.exists()


def test_a_job_is_deleted_while_its_files_are_open(lab):
    trial = lab.start(["true"], **NEVER_LATE)
    trial.wait()
    with trial.job.folder.daemon_log.open():
        deleted = shoal("delete", trial.name)
    assert (deleted.returncode, deleted.stderr, list(JobFolder.all())) == (0, "", [])
    jobs = trial.job.folder.path.parent
    wait_until(lambda: not list(jobs.rglob(".nfs*")), "the closed file to go")
    (jobs / "next").mkdir()
    JobFolder(jobs / "next").remove()
    assert not list(jobs.iterdir())


def test_a_disturbed_job_is_followed_and_resumed_from_another_host(lab):
    command = python("classifier.py", "--checkpoint-every", 2)
    calm = lab.start(command, **NEVER_LATE).result()
    acts = [gate("watched", step=1, rank=0), kill(5, 0), suspend(12)]
    trial = lab.start(command, acts, workers=2, **NEVER_LATE)
    trial.wait_for_act("gate")
    with (
        running(shoal_there("wait", trial.name)) as waiting,
        running(shoal_there("logs", "-f", trial.name), stdout=subprocess.PIPE, text=True) as logs,
    ):
        assert any("training with" in line for line in logs.stdout)
        trial.open_gate("watched")
        trial.wait(State.SUSPENDED)
        assert waiting.wait() == 75
        followed = logs.stdout.read()
        assert "SIGKILL" in followed, (logs.wait(), followed, trial.log())
    listed = subprocess.check_output(shoal_there("checkpoints", trial.name), text=True)
    assert "damaged" not in listed
    trial.job.resume()
    assert trial.result() == calm
    subprocess.run(shoal_there("delete", trial.name), check=True)
