import copy
import random
from collections import defaultdict

import pytest
import torch

from shoal.training.adapters.effects import Effects, find_contested, of_another_device
from shoal.training.adapters.inspection import depends_on_the_rank, find_counters, reads_argument
from shoal.training.state.encoded import Encoded


class Meter:
    def __init__(self):
        self.sum, self.values = 0, []

    def update(self, value):
        self.sum += value
        self.values.append(value)


class Owner:
    def __init__(self):
        self.count, self.total, self.last = 0, torch.zeros(2), None
        self.seen, self.long, self.sums = [], list(range(2000)), {"a": 0}
        self.by_mode = {"train": defaultdict(list)}
        self.cells, self.meters, self.hits = torch.zeros(2), {"loss": Meter()}, 0
        self.by_loader, self.by_class = [[], {"all": []}, torch.zeros(2)], [[] for _ in range(99)]

    def add(self, value):
        self.count += value

    def add_in_place(self, value):
        self.total += value

    def add_by_key(self, value):
        self.sums["a"] += value

    def add_to_a_cell(self, value):
        self.cells[1] += value

    def append(self, value):
        self.seen.append(torch.tensor(value))
        self.long.append(value)

    def append_by_key(self, value):
        self.by_mode["train"][value % 3].append(value)

    def append_by_index(self, value):
        self.by_loader[0].append(value)
        self.by_loader[1]["all"].append(value)
        self.by_class[value - 1].append(value)

    def add_by_index(self, value):
        self.by_loader[2] += value

    def add_to_a_meter(self, value):
        self.meters["loss"].update(value)

    @torch.inference_mode()
    def add_in_inference_mode(self, value):
        self.hits += torch.tensor(value)

    def create(self, value):
        vars(self).setdefault("late", {}).setdefault("items", []).append(value)

    def overwrite(self, value):
        self.last = float(value)


ACTIONS = [action for name, action in vars(Owner).items() if not name.startswith("_")]


def contents(owner):
    table = vars(owner) | {"meters": vars(owner.meters["loss"])}
    return Encoded.of(dict(sorted(table.items())), "").decode().__repr__()


def record(effects, work):
    with effects.recording() as changes:
        work()
    return Encoded.of(changes, "").decode()


@pytest.mark.parametrize("seed", range(20))
def test_replaying_batches_equals_running_them_in_order(seed):
    draw, in_order, computer, follower = random.Random(seed), Owner(), Owner(), Owner()
    recorder, replayer = Effects([computer], ()), Effects([follower], ())
    for _ in range(3):
        batches = [[(a, draw.randint(1, 99)) for a in draw.sample(ACTIONS, 4)] for _ in range(4)]
        opening, records = contents(computer), []
        for batch in batches:
            for action, value in batch:
                action(in_order, value)
            records.append(record(recorder, lambda b=batch: [a(computer, v) for a, v in b]))
            assert contents(computer) == opening
        for changes in records:
            replayer.apply(copy.deepcopy(changes))
            recorder.apply(changes)
        assert contents(follower) == contents(computer) == contents(in_order)


def test_values_that_may_build_on_each_other_are_found():
    owner = Owner()
    effects = Effects([owner], ())
    one, two = (record(effects, lambda v=v: (owner.overwrite(v), owner.add(v))) for v in (1, 2))
    word = record(effects, lambda: (setattr(owner, "last", "a word"), owner.add(1)))
    found = list(map(find_contested, ([one], [one, one], [one, two], [word, word], [one, word])))
    assert found == [None, "last", "last", None, "last"]


def test_other_devices_only_append():
    owner = Owner()
    effects = Effects([owner], ())
    effects.apply(of_another_device(record(effects, lambda: [a(owner, 5) for a in ACTIONS])))
    assert (owner.count, owner.last, owner.seen) == (0, None, [5])


def test_what_hooks_do_is_read_from_their_code():
    class Hooks:
        def ignores(self, trainer, batch):
            return trainer.is_global_zero

        def captures(self, trainer, batch):
            return lambda: batch

        def passes_on(self, *arguments):
            print(*arguments)

    hooks = Hooks().ignores, Hooks().captures, Hooks().passes_on
    assert [reads_argument(hook, 1) for hook in hooks] == [False, True, True]
    assert [depends_on_the_rank(hook) for hook in hooks] == [True, False, False]
    entries = {("sums", "a"), ("cells", 1), ("by_loader", 2)}
    assert find_counters(Owner).keys() == {("count",), ("total",), ("hits",), *entries}
