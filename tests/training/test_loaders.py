"""DataLoaders and Streams on one replica, in this process."""

import collections
import copy
import multiprocessing
import random
import tempfile
import threading
from concurrent.futures import process

import psutil
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import shoal
from tests.harness import wait_until
from tests.training.test_loop import SIZES


@pytest.fixture
def epochs(run):
    run.track(state={})

    def epochs(dataset, count=1, **options):
        """For each epoch, its steps, each as its micro-batches."""
        found = [[]]
        for step in run.steps(dataset, epochs=count, **options):
            found[-1].append([torch.as_tensor(batch).tolist() for batch in step])
            found += [[]] if step.ends_epoch else []
        return found[:-1]

    return epochs


def flat(epoch):
    return [sample for step in epoch for batch in step for sample in batch]


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(11))


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(range(11), 2),
        DataLoader(range(11), 2, drop_last=True, collate_fn=lambda samples: samples[::-1]),
        DataLoader(range(11), batch_sampler=[[3], [1, 2, 9], [0, 0], [5], [4]], num_workers=2),
        DataLoader(torch.arange(11), batch_size=None, sampler=[[3, 4], [1], [7, 8], [2]]),
        DataLoader([[1, 2], [3], [4], [5, 6]], batch_size=None),
        DataLoader(Counting(), 2),
        DataLoader(Counting(), 2, drop_last=True),
    ],
    ids=range(7),
)
def test_a_loaders_batches_are_the_micro_batches(epochs, loader):
    plain = [torch.as_tensor(batch).tolist() for batch in loader]
    assert epochs(loader, micro_batches=3) == [[plain[n : n + 3] for n in range(0, len(plain), 3)]]


def test_batches_of_unequal_size_give_the_gradient_of_the_whole(run):
    model, inputs = nn.Linear(2, 1).to(run.device), torch.randn(6, 2)
    plain = copy.deepcopy(model)
    plain(inputs.to(run.device)).square().mean().backward()
    run.track(model=model)
    loader = DataLoader(inputs, batch_sampler=[[0], [1, 2, 3], [4, 5]])
    for step in run.steps(loader, micro_batches=3, epochs=1):
        for batch in step:
            step.backward(model(batch).square().mean())
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(40), 40))


class InPlace:
    def __init__(self, indices):
        self.indices = list(indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": ByEpoch()},
        {"sampler": InPlace(range(40))},
    ],
    ids=range(4),
)
def test_each_epoch_has_an_order_of_its_own(epochs, options):
    first, second = map(flat, epochs(DataLoader(range(40), 4, **options), 2, micro_batches=3))
    assert sorted(first) == sorted(second) == list(range(40)) and first != second


def test_a_sampler_may_be_endless(run):
    class Endless:
        def __iter__(self):
            return iter(lambda: random.randrange(9), None)

    run.track(state={})
    steps = run.steps(DataLoader(range(9), 2, sampler=Endless()), micro_batches=2, max_steps=30)
    assert len(steps) == 30 and not any(step.ends_epoch for step in steps)


class Unseeded:
    def __iter__(self):
        return iter(random.Random().sample(range(40), 40))


class SelfCounting(ByEpoch):
    set_epoch = property()

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


@pytest.mark.parametrize(
    ("loader", "options", "cause"),
    [
        (DataLoader(range(9), sampler=data.DistributedSampler(range(9), 2, 0)), {}, "whole job"),
        (DataLoader(range(9), num_workers=1, worker_init_fn=print), {}, "worker_init_fn"),
        (DataLoader(range(9), num_workers=1, in_order=False), {}, "in_order=False"),
        (DataLoader(Counting(), num_workers=2), {}, "num_workers=2.*shoal.Streams"),
        (DataLoader(range(40), sampler=SelfCounting()), {}, "counts its own epochs"),
        (DataLoader(range(9), sampler=(n for n in range(9))), {}, "cannot be copied"),
        (DataLoader(range(40), sampler=Unseeded()), {}, "the sampler is not repeatable"),
        (DataLoader(range(9), 10, drop_last=True), {}, "yields no batch"),
        (DataLoader(range(9)), {"collate_fn": list}, "own settings, and collate_fn"),
        (DataLoader(range(9)), {"shuffle": False}, "own settings, and shuffle"),
        (DataLoader(range(9)), {"micro_batches": None}, "micro_batches=8"),
        (range(9), {"batch_size": 1}, "micro_batches is for a DataLoader"),
    ],
    ids=range(12),
)
def test_a_loader_that_cannot_keep_the_promise_is_refused(epochs, loader, options, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        epochs(loader, 2, **{"micro_batches": 2} | options)


RESUMED = """
run, seen = shoal.join(checkpoint_every=1), {"batches": []}
run.track(seen=seen)
for step in run.steps(dataset, max_steps=steps, **sizes):
    batches = [batch.tolist() for batch in step]
    seen["batches"].append(batches)
"""


def test_a_sampler_that_has_changed_half_way_through_an_epoch_is_refused(execute, monkeypatch):
    def loader(order):
        return {"dataset": DataLoader(range(9), sampler=order), "sizes": {"micro_batches": 2}}

    monkeypatch.setattr("shoal.training.data.samplers._PROBED_BATCHES", 2)
    execute(RESUMED, steps=3, **loader([0, 1, 2, 3, 4, 5, 6, 7]))
    with pytest.raises(shoal.ShoalError, match="does not give the order that the job has followed"):
        execute(RESUMED, steps=4, **loader([0, 1, 3, 2, 4, 5, 6, 7]))


CURRICULUM = """
class Easiest:
    count = 6
    def __iter__(self): return iter(torch.randperm(self.count).tolist())
    def state_dict(self): return {"count": self.count}
    def load_state_dict(self, state): self.count = state["count"]

run, seen, sampler = shoal.join(), {"batches": []}, Easiest()
run.track(seen=seen, **({"sampler": sampler} if is_tracked else {}))
loader = torch.utils.data.DataLoader(range(99), sampler=sampler)
for step in run.steps(loader, micro_batches=2, max_steps=steps):
    seen["batches"].append([batch.item() for batch in step])
    sampler.count = 7 + step.index
"""


def test_a_sampler_that_the_loop_changes_is_tracked_or_refused(execute):
    calm = execute(CURRICULUM, steps=9, is_tracked=True, out="calm").seen["batches"]
    assert sorted(sample for step in calm[3:8] for sample in step) == list(range(9))
    for steps in (2, 3, 5, 9):
        resumed = execute(CURRICULUM, steps=steps, is_tracked=True).seen["batches"]
    assert resumed == calm
    with pytest.raises(shoal.ShoalError, match=r"add the sampler itself to run\.track"):
        execute(CURRICULUM.replace("def load_", "def no_"), steps=2, is_tracked=False, out="other")


def test_streams_end_one_by_one(epochs):
    streams = shoal.Streams(lambda index, count: range(10 * index, 10 * index + (1, 4, 3)[index]))
    epoch = [[[0], [10, 11], [20, 21]], [[12, 13], [22]]]
    assert epochs(streams, 2, batch_size=2, global_batch_size=6) == [epoch, epoch]
    whole = [[[10, 11], [20, 21]], [[12, 13]]]
    assert epochs(streams, batch_size=2, global_batch_size=6, drop_last=True) == [whole]


def test_ragged_streams_give_the_mean_gradient_and_a_skipped_step_moves_on(run):
    weight = nn.Parameter(torch.zeros((), device=run.device))
    run.track(state={"weight": weight}, optimizer=torch.optim.SGD([weight]))
    streams = shoal.Streams(lambda index, _: [1.0, 2.0, 3.0, 7.0][: 4 - index])
    for step in run.steps(streams, batch_size=2, global_batch_size=4, epochs=1):
        with pytest.raises(shoal.ShoalError, match="known only after the inner loop"):
            assert step.ends_epoch
        if step.index:
            for batch in step:
                step.backward(weight * batch.mean())
            assert (weight.grad.item(), step.ends_epoch) == (pytest.approx(13 / 3), True)
    assert step.index == 1


class Numbers:
    """`slip` is how far off its state is."""

    reads = 0

    def __init__(self, first, slip=0):
        self.next, self.slip = first, slip

    def __iter__(self):
        while True:
            self.next += 1
            Numbers.reads += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next + self.slip}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("slip", [0, 1])
def test_streams_resume_by_their_state_if_that_is_whole(execute, slip, capsys):
    streams = {
        "dataset": shoal.Streams(lambda index, _: Numbers(1000 * index, slip)),
        "sizes": SIZES,
    }
    calm = execute(RESUMED, steps=32, out="calm", **streams).seen
    execute(RESUMED, steps=30, **streams)
    Numbers.reads = 0
    assert execute(RESUMED, steps=32, **streams).seen == calm
    assert (Numbers.reads > 12 * 30, "read again" in capsys.readouterr().err) == (slip, slip)


class RarelyAugmented(Numbers):
    def __init__(self, index, _):
        super().__init__(1000 * index)
        self.generator = random.Random(index)

    def __iter__(self):
        return (-n if self.generator.random() < 0.03 else n for n in super().__iter__())


def test_a_generator_that_a_streams_state_leaves_out_is_noticed(execute):
    streams = {"dataset": shoal.Streams(RarelyAugmented), "sizes": SIZES}
    calm = execute(RESUMED, steps=20, out="calm", **streams).seen
    execute(RESUMED, steps=2, **streams)
    assert execute(RESUMED, steps=20, **streams).seen == calm


def test_a_generator_that_streams_share_is_keyed(execute):
    generator = random.Random(0)
    draws = shoal.Streams(lambda *_: iter(generator.random, None))
    calm = execute(RESUMED, steps=5, out="calm", dataset=draws, sizes=SIZES).seen
    execute(RESUMED, steps=3, dataset=draws, sizes=SIZES)
    assert execute(RESUMED, steps=5, dataset=draws, sizes=SIZES).seen == calm
    assert len({value for step in calm["batches"] for batch in step for value in batch}) == 60


@pytest.mark.parametrize(
    ("open_stream", "cause"),
    [
        (lambda *_: [], "every stream is empty"),
        (lambda *_: None, "must return an iterable"),
        (lambda *_: iter(random.SystemRandom().random, None), "stream 0 is not repeatable"),
    ],
)
def test_a_bad_stream_is_named(epochs, open_stream, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        epochs(shoal.Streams(open_stream), **SIZES)


@pytest.mark.parametrize("dataset", [Counting(), shoal.Streams(lambda i, n: range(11)[i::n])])
def test_each_sample_is_collated_once_but_for_the_checks(epochs, dataset, monkeypatch):
    monkeypatch.setattr("shoal.training.checks.data_check._TIME_SHARE", 1e-12)
    counts = collections.Counter()

    def collate(samples):
        counts.update(samples)
        return samples

    (epoch,) = epochs(dataset, batch_size=2, global_batch_size=4, collate_fn=collate)
    checked = set(epoch[0][0])
    assert {counts[sample] for sample in set(range(11)) - checked} == {1}
    assert max(counts.values()) <= 4


def test_closed_loaders_leave_no_thread_that_would_hold_up_the_exit(run):
    """The processes are killed as they write batches that are larger than a pipe."""
    run.track(state={})
    before, options = (
        set(threading.enumerate()),
        {"collate_fn": lambda _: bytes(1 << 23), "num_workers": 2},
    )
    for _ in range(3):
        for step in run.steps(range(99), batch_size=1, global_batch_size=1, **options):
            assert [len(batch) for batch in step] == [1 << 23]
            break
    left = set(threading.enumerate()) - before
    assert not [thread for thread in left if isinstance(thread, process._ExecutorManagerThread)]


def test_a_killed_loader_is_replaced_and_leaves_no_file(run, monkeypatch, tmp_path):
    (temporary := tmp_path.parent / "t").mkdir()  # A socket's path must be short.
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    run.track(state={})
    sizes, seen = {"batch_size": 1, "global_batch_size": 1, "shuffle": False}, []
    others = set(multiprocessing.active_children())
    for step in run.steps(torch.arange(9), max_steps=9, num_workers=2, **sizes):
        seen += map(int, step)
        if step.index == 2:
            first, second = (
                psutil.Process(p.pid) for p in set(multiprocessing.active_children()) - others
            )
            first.kill()
            wait_until(lambda: not second.is_running(), "the pool to end the other")  # noqa: B023
    assert (seen, list(temporary.iterdir())) == (list(range(9)), [])
