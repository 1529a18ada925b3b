"""The autoscaler, on simulated jobs whose speed at each size is known."""

import math
import os
import random

import msgspec
import pytest

from shoal.common.control.messages import ProgressReport
from shoal.common.job.term import SizeSearch
from shoal.controlplane.autoscaling.policy import TO_GROW, Autoscaler, View
from shoal.controlplane.autoscaling.sizes import Sizes

HOUR = 3600


class Job:
    """`seconds(workers)` is a step's true time. Each is noisy, and one in 20 takes far longer."""

    def __init__(self, seconds, sizes, seed=0, noise=0.03, start=None):
        self.seconds, self.sizes, self.noise = seconds, sizes, noise
        self.random = random.Random(seed)
        self.workers = start or sizes.least
        self.room, self.queue, self.loses_its_coordinator = sizes.most, 10.0, 0.0
        self.now = self.asked_at = 0.0
        self.autoscaler = Autoscaler(SizeSearch(self.workers), 0.0)
        self.steps = self.generation = 0
        self.events, self.history = [], []

    def run(self, duration):
        """Returns the share of that time which it spent at each size."""
        began_at, time_at = self.now, {}
        while self.now < began_at + duration:
            granted = min(self.autoscaler.search.wanted, self.room)
            if granted <= self.workers:
                self.asked_at = self.now
            if granted < self.workers or self.now - self.asked_at > self.queue:
                self.workers, self.generation = granted, self.generation + 1
                self.history.append(granted)
            took = self.seconds(self.workers) * self.random.lognormvariate(0, self.noise)
            took *= 4 if self.random.random() < 0.05 else 1
            self.now, self.steps = self.now + took, self.steps + 1
            time_at[self.workers] = time_at.get(self.workers, 0) + took
            if self.random.random() < self.loses_its_coordinator:
                stored = msgspec.json.encode(self.autoscaler.search)
                self.autoscaler = Autoscaler(msgspec.json.decode(stored, type=SizeSearch), self.now)
            report = ProgressReport(self.steps, samples=64 * self.steps, clock=self.now)
            view = View(self.sizes, self.workers, self.generation, report, granted > self.workers)
            self.events += self.autoscaler.observe(view, self.now)
        return {size: time / (self.now - began_at) for size, time in time_at.items()}

    @property
    def kept(self):
        return self.autoscaler.search.size

    def moves(self):
        return sum(event.endswith(("keeping more", "fewer will do")) for event in self.events)


def on_a_link(micro_batches, cost, compute=2.0):
    """Each further worker adds `cost` seconds to a step."""
    return lambda workers: compute * math.ceil(micro_batches / workers) + cost * (workers - 1)


PEAK_AT_3 = on_a_link(12, 2.2), Sizes(1, 6, 12)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHOAL_TEST_SEEDS", "12"))))
def test_it_keeps_a_size_that_pays_and_does_not_flap(seed):
    draw = random.Random(seed)
    micro_batches, most = draw.choice([4, 7, 12, 16, 64, 96]), draw.choice([4, 6, 16, 64])
    sizes = Sizes(draw.choice([1, 1, 2]), most, micro_batches)
    seconds = on_a_link(micro_batches, draw.choice([0, 0.05, 0.3, 1, 3]))
    start = draw.randint(sizes.least, most)
    job = Job(seconds, sizes, seed, draw.choice([0.01, 0.05, 0.1]), start)
    job.loses_its_coordinator = draw.choice([0, 0.003])

    def worth(size):
        return 1 / seconds(size) / size**TO_GROW

    job.run(3 * HOUR)
    assert worth(job.kept) >= 0.85 * max(map(worth, sizes.useful))
    assert set(job.history) <= {start, *sizes.useful}
    moves, time_at = job.moves(), job.run(3 * HOUR)
    assert job.moves() <= moves + 1
    assert sum(share * worth(size) for size, share in time_at.items()) >= 0.9 * worth(job.kept)


@pytest.mark.parametrize("start", range(1, 7))
def test_it_finds_the_peak_from_any_start_and_says_why(start):
    job = Job(*PEAK_AT_3, start=start, noise=0)
    job.run(HOUR / 2)
    assert job.kept == 3
    assert "settled on 3 workers: no other size that was tried is better" in job.events
    if start == 3:
        said = "5.08 samples/s on 4 workers, against 5.16 samples/s on 3 workers: more do not pay"
        assert job.events[:2] == ["trying 4 workers", said]


def test_it_says_so_if_a_gain_is_lost_in_the_noise():
    job = Job(lambda workers: 1 if workers == 1 else 0.8, Sizes(1, 2, 2), noise=0.6)
    job.run(HOUR)
    assert any(event.endswith("on 1 worker: noise could explain that") for event in job.events)


def test_it_skips_sizes_that_cannot_help():
    job = Job(on_a_link(8, 0), Sizes(1, 7, 8))
    job.run(HOUR)
    assert job.history == [2, 4]
    assert (
        job.events[-1] == "settled on 4 workers: no size up to 7 shortens a step of 8 micro-batches"
    )
    job = Job(on_a_link(8, 0), Sizes(1, 8, 8), start=6)
    job.run(HOUR)
    assert (job.history[0], job.kept) == (4, 8)
    assert Sizes(1, 9, 16, width=4).useful == [1, 2, 4]


def test_it_reaches_a_large_size_in_few_trials():
    job = Job(on_a_link(1024, 0, compute=0.02), Sizes(1, 256, 1024))
    job.run(HOUR / 4)
    assert job.kept == 256
    assert len(job.history) <= 10


def test_it_looks_past_a_second_worker_that_only_costs():
    job = Job(lambda workers: 12 / workers + 5.2 * (workers > 1), Sizes(1, 6, 12))
    job.run(HOUR)
    assert job.kept == 6


@pytest.mark.parametrize("seed", range(2))
def test_it_follows_a_link_that_gets_slow_and_recovers(seed):
    job = Job(on_a_link(12, 0), PEAK_AT_3[1], seed)
    for cost, best in ((0, 6), (2.2, 3), (0.1, 6), (20, 1), (0, 6)):  # Alone, it sees no change.
        job.seconds = on_a_link(12, cost)
        job.run(3 * HOUR)
        assert job.kept == best
    assert any(event.startswith("conditions have changed") for event in job.events)


def test_retries_get_rarer_even_if_the_speed_never_settles():
    job = Job(*PEAK_AT_3)
    job.seconds = lambda workers: PEAK_AT_3[0](workers) * (1 + job.now // 3000 % 2) / 4
    early, late = job.run(HOUR), job.run(8 * HOUR)
    assert late[3] > max(early[3], 0.8)


def test_it_takes_the_room_that_there_is_and_more_when_that_comes():
    job = Job(on_a_link(12, 0), Sizes(1, 12, 12))
    for room in (3, 12, 2, 6):
        job.room = room
        assert job.run(HOUR)[room] > 0.7
    assert "staying on 2 workers until there is room for 12" in job.events


def test_it_keeps_its_place_in_a_long_queue_and_gives_nothing_up_meanwhile():
    job = Job(on_a_link(12, 0), Sizes(1, 6, 12), start=4)
    job.queue = 2 * HOUR
    job.run(5 * HOUR)
    assert job.kept == 6
    assert min(job.history) >= 3
