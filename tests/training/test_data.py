"""The data is what the script says, whichever process loads it."""

import dataclasses
import pathlib
import types

import numpy as np
import pytest
import torch

from shoal import ShoalError
from shoal.training.data.batches import digest

LOOP = """
run = shoal.join()
seen = {"batches": []}
run.track(seen=seen)
for step in run.steps(data, batch_size=2, global_batch_size=6, max_steps=limit, **options):
    for batch in step:
        step.add(**{f"values": torch.as_tensor(batch).double().sum(0)})
    seen["batches"].append(torch.as_tensor(step.totals["values"]).tolist())
"""
MAPPED = """
class Data(torch.utils.data.Dataset):
    def __init__(self):
        {set_up}
    def __len__(self):
        return 18
    def __getitem__(self, index):
        {draw}
data = Data()
"""


def batches(execute, dataset, out, limit=8, **options):
    return execute(dataset, LOOP, out=out, limit=limit, options=options).seen["batches"]


@pytest.mark.parametrize(
    ("set_up", "draw"),
    [
        ("self.rng = np.random.default_rng(7)", "return self.rng.random()"),
        ("self.rng = np.random.default_rng()", "return self.rng.random()"),
        ("self.steps = [{'rng': np.random.RandomState(7)}]", "return self.steps[0]['rng'].rand()"),
        ("rng = random.Random(7); self.draw = lambda: rng.random()", "return self.draw()"),
        ("self.draw = random.Random(7).random", "return self.draw() if index == 11 else 0.0"),
        ("global rng; rng = torch.Generator()", "return torch.rand((), generator=rng)"),
        ("self.rng = None", "self.rng = self.rng or random.Random(7); return self.rng.random()"),
    ],
)
def test_a_datasets_own_generator_is_keyed(execute, set_up, draw):
    dataset = MAPPED.format(set_up=set_up, draw=draw)
    whole = batches(execute, dataset, "whole")
    assert whole[:3] != whole[3:6], "each epoch draws anew"
    batches(execute, dataset, "resumed", limit=4)
    assert batches(execute, dataset, "resumed") == whole
    assert batches(execute, dataset, "loaders", num_workers=2) == whole


def test_generators_that_were_seeded_alike_draw_alike(execute):
    dataset = MAPPED.format(
        set_up="self.image, self.mask, self.other = map(random.Random, (1, 1, 2))",
        draw="return torch.tensor([g.random() for g in (self.image, self.mask, self.other)])",
    )
    assert all(image == mask != other for image, mask, other in batches(execute, dataset, "out"))


def test_a_generator_that_is_only_copied_keeps_its_seed(execute):
    draw = "import copy; return copy.copy(self.rng).random()"
    dataset = MAPPED.format(set_up="self.rng = random.Random(7)", draw=draw)
    assert batches(execute, dataset, "out") == [pytest.approx(6 * 0.32383276483316237)] * 8


@pytest.mark.parametrize("first_draw", [0, 15])
def test_a_stream_with_its_own_generator_resumes_in_a_later_epoch(execute, first_draw):
    stream = f"""
    class Data(torch.utils.data.IterableDataset):
        rng = random.Random(7)
        def __iter__(self):
            return (self.rng.random() if index >= {first_draw} else 0.0 for index in range(18))
    data = Data()
    """
    whole = batches(execute, stream, "whole", limit=9)
    assert len({whole[2], whole[5], whole[8]}) == 3
    batches(execute, stream, "resumed", limit=7)
    assert batches(execute, stream, "resumed", limit=9) == whole


def test_a_stream_that_counts_its_own_epochs_is_refused(execute):
    stream = """
    class Data(torch.utils.data.IterableDataset):
        epoch = 0
        def __iter__(self):
            self.epoch += 1
            return iter(range(self.epoch, self.epoch + 18))
    data = Data()
    """
    with pytest.raises(ShoalError, match=r"the stream is not repeatable.*set_epoch"):
        batches(execute, stream, "out")


def test_a_collate_function_may_change_a_streams_samples(execute):
    stream = """
    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": torch.tensor(index)} for index in range(18))
    data = Data()
    options["collate_fn"] = lambda samples: torch.stack([s.pop("x").add_(1) for s in samples])
    """
    assert batches(execute, stream, "out", limit=3) == [21, 57, 93]


@pytest.mark.parametrize(
    ("set_up", "draw", "loaders"),
    [
        ("self.rng = random.SystemRandom()", "return self.rng.random()", 0),
        ("self.rng = random.SystemRandom()", "return self.rng.random()", 1),
        (
            "self.rows = torch.ones(18, 99)",
            "self.rows[index, random.randrange(99)] = 0; return self.rows[index]",
            0,
        ),
        ("self.count = itertools.count()", "return next(self.count)", 0),
        ("import os; self.pid = os.getpid", "return self.pid()", 1),
        ("self.rows = torch.zeros(18)", "return self.rows[index].add_(1).clone()", 0),
    ],
)
def test_data_that_cannot_be_repeated_is_refused_at_once(execute, set_up, draw, loaders):
    with pytest.raises(ShoalError, match="not repeatable: the first micro-batch of step 0"):
        batches(execute, MAPPED.format(set_up=set_up, draw=draw), "out", num_workers=loaders)


def test_the_data_is_checked_again_later(execute, monkeypatch):
    monkeypatch.setattr("shoal.training.checks.data_check._TIME_SHARE", float("inf"))
    draw = "return random.SystemRandom().random() if len(seen['batches']) > 4 else 0.0"
    with pytest.raises(ShoalError, match="not repeatable: the first micro-batch of step 6"):
        batches(execute, MAPPED.format(set_up="pass", draw=draw), "out")


@pytest.mark.parametrize("is_open_before", [False, True])
def test_loader_processes_do_not_share_a_files_offset(execute, is_open_before):
    """Each seeks, and reads only when the other has sought too."""
    dataset = f"""
    import multiprocessing, os
    open("records", "wb").write(bytes(range(18)))
    both, parent = multiprocessing.Barrier(2), os.getpid()
    class Data(torch.utils.data.Dataset):
        file = None
        def __len__(self):
            return 18
        def __getitem__(self, index):
            opens.append(os.getpid()) if self.file is None else None
            self.file = self.file or open("records", "rb", buffering=0)
            self.file.seek(index)
            if index in (2, 4) and os.getpid() != parent:
                both.wait(60)
            return self.file.read(1)[0]
    data, opens = Data(), []
    {"data[0]" * is_open_before}
    """
    script = execute(dataset, LOOP, limit=1, options={"num_workers": 2, "shuffle": False})
    assert script.seen["batches"] == [15]
    assert len(script.opens) == is_open_before, "Shoal loads nothing in the parent"


class Graph:
    def __init__(self, values):
        self.store = types.SimpleNamespace(values=values, parent=self)


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


@pytest.mark.parametrize(
    "box",
    [
        Graph,
        Slotted,
        dataclasses.make_dataclass("Box", ["values"]),
        lambda values: [{"deep": Graph(values.numpy())}],
        lambda values: values.to_sparse(),
        lambda values: torch.nested.nested_tensor([values, values[:1]], layout=torch.jagged),
        lambda values: np.array([str(value) for value in values]),
        lambda values: {str(value) for value in values},
        lambda values: bytearray(values.numpy()),
    ],
)
def test_the_digest_looks_inside_a_batch_of_any_type(box):
    one, same, other = (digest(box(torch.tensor([1.0, last]))) for last in (2, 2, 3))
    assert one == same != other


def test_the_digest_passes_over_what_is_no_data():
    with pathlib.Path(__file__).open() as file:
        batch = [torch.ones(2), file, pathlib.Path("/scratch"), None, print]
        assert digest(batch).value == digest(batch[:1]).value
