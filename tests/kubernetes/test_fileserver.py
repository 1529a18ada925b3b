import errno
import random
import shutil
from types import SimpleNamespace

import pytest

from shoal.common.control import wire
from shoal.kubernetes.fileserver.filesystem import LauncherFileSystem
from shoal.kubernetes.fileserver.protocol import BLOCK, FileRequest
from shoal.kubernetes.fileserver.server import FileServer


@pytest.fixture
def fileserver(tmp_path):
    return served(FileServer(tmp_path, tmp_path / "output"), times=2)  # As when an answer is lost.


def served(file_server, times=1):
    class Direct:
        def call(self, request, kind):
            for _ in range(times):
                answer = file_server.answer(sent(request, FileRequest))
            return sent(answer, kind)

    def sent(message, kind):
        frame = wire.frame(message)
        assert wire.body_size(frame[: wire.LENGTH.size], wire.CONTROL_LIMIT)
        return wire.parse(frame[wire.LENGTH.size :], kind)

    return LauncherFileSystem(caller=Direct())


@pytest.mark.parametrize("size", [0, 1, BLOCK, 3 * BLOCK + 5])
def test_a_file_comes_back_as_it_went(fileserver, tmp_path, size):
    data = random.Random(size).randbytes(size)
    (tmp_path / "sent").write_bytes(data)
    fileserver.put_file(str(tmp_path / "sent"), "output/a b/#1")
    assert fileserver.find("output") == ["output/a b/#1"]
    fileserver.get_file("output/a b/#1", str(tmp_path / "back"))
    assert (tmp_path / "back").read_bytes() == fileserver.cat_file("output/a b/#1") == data
    fileserver.rm("output/a b", recursive=True)
    assert fileserver.ls("output") == []


def test_a_file_appears_only_whole(fileserver, tmp_path):
    with pytest.raises(KeyError), fileserver.open("output/a", "wb") as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(FileNotFoundError), fileserver.open("output/b", "wb") as file:
        file.write(b"half")
        for draft in (tmp_path / "drafts").iterdir():  # As when the launcher is replaced.
            draft.unlink()
    assert not fileserver.exists("output/a") and not fileserver.exists("output/b")


@pytest.mark.parametrize(("capacity", "free"), [(None, 5000), (9000, 5000), (1000, 700), (10, 0)])
def test_the_free_bytes_are_the_disks_within_the_claim(tmp_path, monkeypatch, capacity, free):
    monkeypatch.setattr(shutil, "disk_usage", {tmp_path: SimpleNamespace(free=5000)}.get)
    fileserver = served(FileServer(tmp_path, tmp_path / "output", capacity))
    fileserver.pipe_file("output/a/b", bytes(300))
    assert fileserver.free_bytes() == free


def test_a_full_disk_is_told_by_its_errno_and_the_draft_goes(tmp_path):
    fileserver = served(FileServer(tmp_path, tmp_path / "output"))
    with pytest.raises(OSError) as failure, fileserver.open("output/a", "wb") as file:
        file.write(b"fits")
        (draft,) = (tmp_path / "drafts").iterdir()
        draft.unlink()
        draft.symlink_to("/dev/full")
        file.write(b"does not")
    assert failure.value.errno == errno.ENOSPC
    assert not any((tmp_path / "drafts").iterdir())


@pytest.mark.parametrize("path", ["status.json", "output/../status.json", "../elsewhere"])
def test_only_the_output_can_be_changed(fileserver, path):
    with pytest.raises(PermissionError):
        fileserver.pipe_file(path, b"a")
    with pytest.raises(PermissionError):
        fileserver.rm(path)
