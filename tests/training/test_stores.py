"""An output folder that fails, for a moment or for good."""

import errno
import shutil
import types
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from shoal import ShoalError
from shoal.common.checkpoint_format import layout
from shoal.common.checkpoint_format.layout import Entry
from shoal.training.checkpoint import preflight, retries, tensor_file
from shoal.training.checkpoint.store import CheckpointStore

SCRIPT = """
run = shoal.join()
model = nn.Linear(100, 100)
optimizer = torch.optim.Adam(model.parameters())
run.track(model=model, optimizer=optimizer)
for step in run.steps(range(8), batch_size=1, global_batch_size=1, max_steps=limit):
    taken.append(step.index)
"""


@pytest.fixture
def train(execute, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)

    def train(limit, *more):
        execute(SCRIPT, *more, limit=limit, taken=train.taken)
        return train.taken

    train.taken = []
    return train


def fail(monkeypatch, method, times):
    real, failures = getattr(LocalFileSystem, method), iter(range(times))

    def flaky(*arguments, **options):
        if next(failures, None) is not None:
            raise OSError(errno.EIO, "Slow Down")
        return real(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, method, flaky)


@pytest.mark.parametrize("method", ["ls", "_open", "makedirs"])
def test_a_store_that_fails_for_a_moment_is_tried_again(train, monkeypatch, method):
    train(2)
    fail(monkeypatch, method, times=3)
    assert train(4) == [0, 1, 2, 3]


def test_a_lasting_failure_is_fatal_and_never_a_fresh_start(train, monkeypatch):
    train(2)
    monkeypatch.setattr(retries, "PATIENCE", 0.05)
    fail(monkeypatch, "_open", times=10**9)
    with pytest.raises(ShoalError, match=r"cannot read the checkpoints in .*Slow Down"):
        train(4)
    assert train.taken == [0, 1]


def test_an_output_that_cannot_be_written_is_refused_before_the_first_step(train, monkeypatch):
    full = Path("/dev/full")
    monkeypatch.setattr(LocalFileSystem, "_open", lambda *_, **__: full.open("wb"))
    with pytest.raises(ShoalError, match=r"cannot write checkpoints to .*No space left"):
        train(2)
    assert (train.taken, list(Path("out/checkpoints").iterdir())) == ([], [])


def test_an_output_with_no_room_for_the_moments_is_refused_before_the_first_step(
    train, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
    with pytest.raises(ShoalError, match=r"has 9.31e-05 GiB free, .* need 0.000113 GiB; make room"):
        train(2)
    assert train.taken == []


def test_a_jobs_own_volume_must_hold_all_the_checkpoints_that_are_kept(tmp_path, monkeypatch):
    store = CheckpointStore(f"memory://{tmp_path}")
    monkeypatch.setattr(store.catalog.files, "free_bytes", lambda: 10 << 30, raising=False)
    preflight.check_output(store, 2 << 30)
    with pytest.raises(ShoalError, match=r"has 10 GiB free, .* need 12 GiB; .* larger --storage"):
        preflight.check_output(store, 3 << 30)


def test_metrics_that_could_not_be_written_are_written_later(train):
    log = """
    import os
    os.mkdir("out/metrics.jsonl"); run.log(first=1)
    os.rmdir("out/metrics.jsonl"); run.log(second=2)
    """
    train(1, log)
    assert Path("out/metrics.jsonl").read_text() == '{"first":1,"step":1}\n{"second":2,"step":1}\n'


@pytest.mark.parametrize("noticed", ["at the start", "in a save"])
def test_what_a_killed_writer_left_gives_way_when_the_disk_is_full(train, monkeypatch, noticed):
    train(2)
    (debris := Path("out/checkpoints", Entry.new(0, (3, 0)).folder)).mkdir()
    (debris / layout.DRAFT).touch()
    write = tensor_file.write

    def write_if_there_is_room(*arguments):
        if debris.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    def measure(_):
        return types.SimpleNamespace(free=0 if debris.exists() else 1 << 30)

    if noticed == "in a save":
        monkeypatch.setattr(tensor_file, "write", write_if_there_is_room)
    else:
        monkeypatch.setattr(shutil, "disk_usage", measure)
    train(4)
    assert CheckpointStore("out").load_newest(pytest.fail).progress.step == 4
