"""The matcher, under random orders of arrival."""

import random
from collections import Counter

import pytest

from shoal.horovod.collectives.matching import Matcher
from shoal.horovod.collectives.protocol import (
    Blocked,
    Closing,
    Goodbye,
    Kind,
    Order,
    Refusal,
    Request,
)


def ask(name, serial=0, **more):
    return Request(Kind.ALLREDUCE, name, serial=serial, **more)


@pytest.mark.parametrize("seed", range(100))
def test_all_ranks_carry_out_each_collective_once_and_in_one_order(seed):
    chance = random.Random(seed)
    size = chance.randint(2, 6)
    subset = tuple(sorted(chance.sample(range(size), 2)))
    wanted = [(chance.choice("abcd"), chance.choice([(), subset])) for _ in range(12)]
    own = [[key for key in wanted if rank in (key[1] or [rank])] for rank in range(size)]
    for keys in own:
        chance.shuffle(keys)
    turns = [rank for rank, keys in enumerate(own) for _ in keys]
    chance.shuffle(turns)
    matcher, issued, sequence = Matcher(size), Counter(), []
    done = [[] for _ in range(size)]
    for rank in turns:
        name, ranks = own[rank][issued[rank]]
        mail = matcher.on_message(rank, ask(name, issued[rank], ranks=ranks), 0)
        issued[rank] += 1
        sequence += [(name, ranks)] * bool(mail)
        for receiver, order in mail:
            done[receiver].append(order.serial)
    assert Counter(sequence) == Counter(wanted)
    for rank, serials in enumerate(done):
        assert sorted(serials) == list(range(len(own[rank])))
        assert [own[rank][s] for s in serials] == [k for k in sequence if rank in (k[1] or [rank])]
    assert matcher.give_up(1e9, 1) == []


def test_a_rank_that_is_only_slow_is_no_deadlock():
    matcher = Matcher(2)
    matcher.on_message(0, ask("a"), 0)
    assert matcher.on_message(0, Blocked(0), 1) == []
    assert matcher.overdue(61, 60) == ["allreduce 'a' has waited for 60 s for rank 1 to call it"]
    assert matcher.overdue(62, 60) == matcher.give_up(62, 0) == []
    assert [type(m) for _, m in matcher.on_message(1, ask("a"), 63)] == [Order, Order]
    matcher.on_message(1, ask("b", 1), 64)
    assert matcher.on_message(1, Blocked(1), 65) == []


def test_only_the_rank_that_waits_for_nothing_is_to_blame():
    matcher = Matcher(3)
    matcher.on_message(0, ask("a"), 0)
    matcher.on_message(1, ask("b"), 0)
    assert [closing.is_to_blame for _, closing in matcher.give_up(9, 5)] == [False, False, True]


def test_a_process_set_goes_on_without_a_rank_that_has_ended():
    matcher = Matcher(3)
    assert matcher.on_message(0, Goodbye(lingers=True), 0) == []
    matcher.on_message(1, ask("a", ranks=(1, 2)), 0)
    assert [rank for rank, _ in matcher.on_message(2, ask("a", ranks=(1, 2)), 0)] == [1, 2]
    refusal = Refusal(1, "allreduce 'b': rank 0 ended without calling it", is_loss=True)
    assert matcher.on_message(1, ask("b", 1), 0) == [(1, refusal)]
    matcher.on_message(1, Goodbye(lingers=True), 0)
    assert [type(m) for _, m in matcher.on_message(2, Goodbye(lingers=True), 0)] == [Closing] * 3
