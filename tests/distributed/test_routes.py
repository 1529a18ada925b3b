"""Whichever way partial sums travel, they give the naive sum, and cross between hosts once."""

import itertools
import operator
import random
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.plan import Plan, make_plan
from shoal.distributed.reduce_scatter import ReduceScatter, make_chunks
from shoal.distributed.reducer import Reducer
from shoal.distributed.routes import find_peers, make_routes
from tests.distributed.test_tree import CPU, naive, random_shares
from tests.harness import PATIENCE


class Wire:
    """One order for all messages, within a host too, as with NCCL."""

    def __init__(self, rank, mail, traffic):
        self._rank, self._mail, self._traffic, self._counts = rank, mail, traffic, Counter()

    def swap(self, sends, receives, channel=0):
        for peer, values, _ in sends:
            self._next(self._rank, peer).set_result(values.clone())
            self._traffic.append((self._rank, peer, values.nbytes))
        boxes = [(receive.into, self._next(receive.peer, self._rank)) for receive in receives]

        def arrival():
            arrived = [(into, message.result(PATIENCE)) for into, message in boxes]
            return [values if into is None else into.copy_(values) for into, values in arrived]

        return arrival

    def _next(self, sender, receiver):
        self._counts[sender, receiver] += 1
        return self._mail[sender][receiver].setdefault(self._counts[sender, receiver], Future())


def exchange(plan, hosts, leaves, *, sends_ahead=False, present=None):
    """Each leaf is a list of gradients. Returns each replica's total, and all messages."""
    ranks, traffic = range(len(plan.shares)), []
    layout, present = Layout(leaves[0], CPU), present or b"\1" * len(leaves[0])
    mail = [{peer: {} for peer in find_peers(hosts, rank)} for rank in ranks]

    def replica(rank):
        pool, wire = BufferPool(CPU), Wire(rank, mail, traffic)
        pool.allowance.settle(len(leaves), 1, pool.fit(layout))
        reducer = Reducer(plan, rank, layout, pool)
        for leaf in plan.shares[rank]:
            reducer.add_all(leaf, {i: g.clone() for i, g in enumerate(leaves[leaf]) if present[i]})
        routes = make_routes(plan, hosts, rank, sends_ahead=sends_ahead)
        own = ReduceScatter(reducer, rank, routes, (wire, wire))
        chunks = [
            chunk
            for bucket in layout.buckets
            for chunk in make_chunks(routes, bucket, present, 256)
        ]
        for send_set, chunk in itertools.product(routes.send_sets, chunks):
            own.send_ahead(send_set, chunk)
        for chunk in chunks:
            own.push(chunk)
        own.add_up()
        own.spread()
        return list(itertools.compress(reducer.total, present))

    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(replica, ranks)), traffic


def bytes_between(hosts, traffic):
    host_of = {rank: host for host, ranks in enumerate(hosts) for rank in ranks}
    return sum(size for a, b, size in traffic if host_of[a] != host_of[b])


@pytest.mark.parametrize("seed", range(60))
def test_any_hosts_and_shares_give_the_naive_sum(seed, monkeypatch):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr("shoal.distributed.routes._HALVINGS_PER_STAGE", chance.choice([1, 2, 4]))
    monkeypatch.setenv("SHOAL_SUM_MEMORY", chance.choice(["", "0", "4K"]))
    count, types = chance.randint(1, 24), [torch.float32, torch.bfloat16, torch.float64]
    kinds = [(chance.randint(1, 150), chance.choice(types)) for _ in range(5)]
    present = bytes([1, *(chance.random() < 0.7 for _ in kinds[1:])])
    leaves = [
        [
            torch.randn(length, dtype=dtype) * 10.0 ** chance.randint(-3, 3)
            for length, dtype in kinds
        ]
        for _ in range(count)
    ]
    shares, hosts = [*random_shares(chance, count)[:11], range(0)], defaultdict(list)
    shares[-1] = range(shares[-2].stop, count)
    for rank in range(len(shares)):
        hosts[chance.randrange(7) if seed % 2 else rank // 2].append(rank)
    plan = Plan((0, count), shares, [tree.cover((0, count), share) for share in shares])
    options = {"sends_ahead": seed % 3 > 0, "present": present}
    totals, _ = exchange(plan, list(hosts.values()), leaves, **options)
    expected = list(itertools.compress(map(naive, zip(*leaves, strict=True)), present))
    assert all(all(map(torch.equal, total, expected)) for total in totals)


def test_more_stages_send_no_more_than_a_ring(monkeypatch):
    monkeypatch.setattr("shoal.distributed.routes._HALVINGS_PER_STAGE", 1)
    hosts, leaves = [[2 * n, 2 * n + 1] for n in range(8)], [[torch.ones(1024)]] * 16
    _, traffic = exchange(make_plan(16, (1.0,) * 16), hosts, leaves)
    assert bytes_between(hosts, traffic) == 2 * (len(hosts) - 1) * leaves[0][0].nbytes


@pytest.mark.parametrize(("size", "links"), [(64, 16), (256, 20), (1024, 32)])
def test_a_replicas_messages_hardly_grow_with_the_job(size, links):
    hosts = [list(range(first, first + 8)) for first in range(0, size, 8)]
    routes = make_routes(make_plan(size, (1.0,) * size), hosts, 37, sends_ahead=False)
    assert sum(len(stage.outward) for stage in routes.stages) == links


@pytest.mark.parametrize(("per_host", "count"), [(2, 8), (3, 12), (4, 8)])
def test_two_hosts_send_each_other_one_gradient(per_host, count):
    plan, leaves = make_plan(count, (1.0,) * 2 * per_host), [[torch.ones(384)]] * count
    hosts = [list(range(per_host)), list(range(per_host, 2 * per_host))]
    assert bytes_between(hosts, exchange(plan, hosts, leaves)[1]) == 2 * leaves[0][0].nbytes


@pytest.mark.parametrize("seed", range(40))
def test_shares_that_are_fitted_to_hosts_take_no_longer(seed):
    chance = random.Random(seed)
    count, size = chance.randint(1, 70), chance.randint(2, 12)
    paces = tuple(chance.uniform(1, 1 + seed % 2) for _ in range(size))
    order = 0, *chance.sample(range(1, size), size - 1)
    even, fitted = make_plan(count, paces), make_plan(count, paces, order)
    assert [leaf for rank in order for leaf in fitted.shares[rank]] == list(range(count))
    assert list(map(bool, fitted.shares)) == list(map(bool, even.shares))
    before, after = (max(map(operator.mul, map(len, p.shares), paces)) for p in (even, fitted))
    assert after <= before


def test_shares_cut_the_tree_where_that_is_cheap():
    assert list(map(len, make_plan(16, (1.0,) * 5, (0, 1, 2, 3, 4)).nodes)) == [1] * 5


def test_only_the_last_subtree_of_each_share_waits_for_the_last_backward_pass():
    routes = make_routes(make_plan(8, (1.0,) * 3), [[0], [1], [2]], 0, sends_ahead=True)
    assert routes.send_sets == [{1: (3, 4)}, {0: (0, 2)}]
    assert [link.nodes for link in routes.stages[0].inward] == [[(2, 3)], [(4, 6)], [(6, 8)]]
