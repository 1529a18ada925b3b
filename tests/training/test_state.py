"""State survives a checkpoint whole, and a bad checkpoint is never believed."""

import collections
import json
import math
import pathlib
import random

import numpy as np
import pytest
import safetensors.torch
import torch

from shoal.errors import ShoalError
from shoal.training.checkpoint.store import Checkpoint, CheckpointStore
from shoal.training.state.progress import Progress
from shoal.training.state.tracked import TrackedState

CPU = torch.device("cpu")


def tracking(**objects):
    state = TrackedState(CPU)
    state.add(objects)
    return state


def save(archive, step, state):
    archive.save(Checkpoint(Progress(step=step), {}, "", state.snapshot()))


def files(folder, pattern):
    return sorted(folder.glob(f"checkpoints/*/{pattern}"))


@pytest.mark.parametrize(
    "value",
    [
        [None, True, -3, 2**100, 0.1, -math.inf, math.nan, "é\n", b"\0\xff"],
        {1: (2, [3]), (4, "5"): {6}, None: frozenset("a"), "tensor": ["tensor", 0]},
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        [np.float32(0.1), np.int64(3), np.arange(6).reshape(2, 3).T],
        [torch.Size([2]), torch.bfloat16, CPU, pathlib.Path("a/b")],
        [torch.tensor(1.5), torch.empty(0, 2), torch.tensor([True]), torch.tensor([1j]).cdouble()],
        [torch.arange(6.0).view(2, 3).T, torch.arange(9)[::3], torch.eye(2).to_sparse()],
        np.random.default_rng(0).bit_generator.state,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_as_they_were(tmp_path, value):
    archive, restored = CheckpointStore(str(tmp_path)), {"stale": 1}
    save(archive, 1, tracking(values={"it": value}))
    tracking(values=restored).load(archive.load_newest(pytest.fail).snapshot)
    assert repr(restored) == repr({"it": value})


def test_tied_weights_open_in_safetensors_under_both_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3)).bfloat16()
    model[1].weight = model[0].weight
    save(CheckpointStore(str(tmp_path)), 1, tracking(model=model))
    opened = safetensors.torch.load_file(files(tmp_path, "model.safetensors")[0])
    torch.testing.assert_close(opened, dict(model.state_dict()), rtol=0, atol=0)


@pytest.fixture
def archive(tmp_path):
    archive, model = CheckpointStore(str(tmp_path)), torch.nn.Linear(3, 3)
    for step in range(1, 6):
        save(archive, step, tracking(model=model, more={"x": torch.ones(2)}))
    return archive


def test_the_newest_three_are_kept(tmp_path, archive):
    assert [path.parent.name[:13] for path in files(tmp_path, "manifest.json")] == [
        f"step-0000000{step}" for step in (3, 4, 5)
    ]


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors", "shoal-state.safetensors"])
def test_any_damage_falls_back_to_the_checkpoint_before(tmp_path, archive, name):
    path, chance = files(tmp_path, name)[-1], random.Random(0)
    whole = path.read_bytes()
    spoilt = [whole + b"x", b""]
    for at in chance.sample(range(12, len(whole)), 40):
        spoilt += [
            whole[:at],
            whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :],
        ]
    for contents in spoilt:
        path.write_bytes(contents)
        warnings = []
        assert archive.load_newest(warnings.append).progress.step == 4
        assert name in warnings[0]


def test_a_reformatted_manifest_is_whole(tmp_path, archive):
    path = files(tmp_path, "manifest.json")[-1]
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), newline="\r\n")
    assert archive.load_newest(pytest.fail).progress.step == 5


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
def test_with_no_whole_checkpoint_the_job_does_not_start_afresh(tmp_path, archive, name):
    for path in files(tmp_path, name):
        path.unlink()
    with pytest.raises(ShoalError, match=r"a file is missing.*no whole one is left"):
        archive.load_newest(print)


def test_a_newer_format_is_refused(tmp_path, archive):
    files(tmp_path, "manifest.json")[-1].write_text('{"format": 3, "other": []}')
    with pytest.raises(ShoalError, match=r"has format 3.*upgrade Shoal"):
        archive.load_newest(pytest.fail)


def test_damaged_later_checkpoints_do_not_push_a_good_one_out(tmp_path, archive):
    for path in files(tmp_path, "model.safetensors"):
        path.write_bytes(b"")
    save(archive, 2, tracking(more={}))
    assert archive.load_newest(print).progress.step == 2
