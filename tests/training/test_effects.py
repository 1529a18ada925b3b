import copy
import random
import textwrap
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import pytest
import torch

from shoal.training.adapters.assignments import find_counters
from shoal.training.adapters.dependence import find_contested, find_dependence
from shoal.training.adapters.effects import Effects, of_another_device
from shoal.training.adapters.inspection import depends_on_the_rank, reads_argument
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


STEPS = [
    "self.last = x",
    "self.last = output.last",
    "self.last = x * 2; self.sum += self.last; self.items.append(self.last)",
    "self.last, self.mean = x, x + 1; self.n += 1",
    "self.n += 1\nif self.n % 2: str(self.n)\nself.sum += x",
    "self.n += 1; text = f'{self.n}'; self.sum += x",
    "self.sum += x * self.rate",
    "self.table['sum'] += x; self.table['last'] = x",
    "if 'new' not in self.table: self.table['new'] = 0\nself.table['new'] += x",
    "if self.cache is None: self.cache = [1, 2]\nself.sum += x",
    "if not self.is_ready: self.last = 7; self.is_ready = True",
    "self.n += 1; self.mean += (x - self.mean) / self.n",
    "self.n += 1; delta = x - self.mean; self.mean += delta / 2",
    "low, high = self.mean - x, self.mean + x; self.sum += high; self.mean += 1",
    "self.sum += x; self.n += 1; self.mean = self.sum / self.n",
    "self.sum += x; self.items.append(self.sum)",
    "self.n = self.n + 1",
    "self.rate *= 0.5",
    "self.mean = 0.9 * self.mean + 0.1 * x",
    "self.last = max(self.last, x)",
    "if x > self.last:\n    str(x)\n    self.last = x",
    "self.table['last'] = max(self.table['last'], x)",
    "if len(self.items) < 2: self.items.append(x)",
    "self.n += 1; self.sum += x\nif self.n == 2: str(self.sum); self.sum = 0",
    "self.n += 1\nif x == 2: self.n = 0",
    "self.n += 1\nif self.n % 2 == 0: self.items.append(x)",
    "self.late = getattr(self, 'late', 0) + 1",
    "self.late = getattr(output, 'last', 0) + 1; self.n += getattr(self, 'rate')",
    "if self.cache is None: self.cache = x",
    "if self.cache is None: self.cache = torch.ones(2)",
    "if 'new' not in self.table: self.table['new'] = x",
    "self.text += str(x)",
    "self.text = str(x)",
    "self.items.append(x)",
    "self.items += [x]",
    "self.tally.update([1, x])",
    "self.counts[x > 1] += 1",
    "self.counts.append(x); self.counts.pop(0)",
    "if not self.is_ready: self.last = x; self.is_ready = True",
    "self.items.append(x)\nif len(self.items) > 2: self.items.pop(0)",
    "self.items.append(x)\nif len(self.items) > 2: del self.items[0]",
    "self.counts.append(x); self.counts = []",
    "self.window.append(x)",
    "self.cells[int(x)] = x",
    "self.cells.add_(x)",
]
OWNER = """
class Owner:
    def __init__(self):
        self.n, self.sum, self.mean, self.last, self.rate = 0, 0.0, 0.0, 0.0, 2.0
        self.items, self.window, self.table = [], deque(maxlen=9), dict(sum=0, last=0)
        self.cells, self.cache, self.is_ready = torch.zeros(4), None, False
        self.text, self.tally, self.counts = "", Counter(), [0, 0]

    def end_the_epoch(self):
        self.sum = self.sum / self.n
        if len(self.items) > 4:
            self.items = self.items[-4:]

    def step(self, x, output):
"""


@pytest.mark.parametrize("step", STEPS)
def test_batches_are_found_to_depend_on_each_other_just_when_replaying_them_is_wrong(step):
    exec(
        OWNER + textwrap.indent(step, " " * 8),
        names := {"torch": torch, "deque": deque, "Counter": Counter},
    )
    in_order, replayed = names["Owner"](), names["Owner"]()
    effects, batches, opening = Effects([replayed], ()), [], repr(vars(replayed))
    for x in (3.0, 2.0, 1.0):
        in_order.step(x, output := SimpleNamespace(last=x))
        with effects.recording() as changes:
            replayed.step(x, output)
        batches.append(changes)
        assert repr(vars(replayed)) == opening
    cause = find_dependence(effects, batches)
    assert find_dependence(effects, batches[:1]) is None
    for changes in batches:
        effects.apply(changes)
    assert (cause is None) == (repr(vars(replayed)) == repr(vars(in_order))), cause


@pytest.mark.parametrize("key", ["loss", "new"])
def test_a_meter_that_a_batch_builds_is_taken_back_and_named(key):
    owner = Owner()
    effects, before = Effects([owner], ()), dict(owner.meters)
    changes = record(effects, lambda: owner.meters.update({key: Meter()}))
    assert owner.meters == before
    assert find_dependence(effects, [changes]) == "a batch builds a meter in Owner.meters"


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
