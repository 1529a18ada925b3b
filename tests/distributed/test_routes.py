"""Whichever way partial sums travel, they give the naive sum, and cross between hosts once."""

import operator
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch

from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.plan import Plan, make_plan
from shoal.distributed.reduce_scatter import ReduceScatter
from shoal.distributed.reducer import Reducer
from shoal.distributed.routes import make_routes
from tests.distributed.test_tree import CPU, naive, random_shares
from tests.harness import PATIENCE


class Wire:
    """One order for all messages, within a host too, as with NCCL."""

    def __init__(self, rank, queues, traffic):
        self._rank, self._queues, self._traffic = rank, queues, traffic

    def swap(self, sends, receives, channel=0):
        for peer, values, _ in sends:
            self._queues[self._rank][peer].put(values.clone())
            self._traffic.append((self._rank, peer, values.nbytes))
        boxes = [(receive.into, self._queues[receive.peer][self._rank]) for receive in receives]

        def arrival():
            arrived = [(into, queue.get(timeout=PATIENCE)) for into, queue in boxes]
            return [values if into is None else into.copy_(values) for into, values in arrived]

        return arrival


def exchange(plan, hosts, leaves):
    """Returns each replica's total, and the bytes that crossed between hosts."""
    ranks, traffic = range(len(plan.shares)), []
    routes, layout = make_routes(plan, hosts, sends_ahead=False), Layout(leaves[:1], CPU)
    queues = [[SimpleQueue() for _ in ranks] for _ in ranks]

    def replica(rank):
        reducer, wire = Reducer(plan, rank, layout, BufferPool(CPU)), Wire(rank, queues, traffic)
        for leaf in plan.shares[rank]:
            reducer.add_all(leaf, {0: leaves[leaf].clone()})
        own = ReduceScatter(reducer, rank, routes, (wire, wire))
        for turn in own.turns(layout.buckets[0], b"\1", 1 << 20):
            own.push(turn)
        own.add_up()
        own.spread()
        return reducer.total[0]

    with ThreadPoolExecutor(len(ranks)) as pool:
        totals = list(pool.map(replica, ranks))
    return totals, sum(size for a, b, size in traffic if routes.host_of[a] != routes.host_of[b])


@pytest.mark.parametrize("seed", range(30))
def test_any_hosts_and_shares_give_the_naive_sum(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    count, length = chance.randint(1, 16), chance.randint(1, 400)
    leaves = [torch.randn(length) * 10.0 ** chance.randint(-3, 3) for _ in range(count)]
    shares, hosts = random_shares(chance, count), defaultdict(list)
    for rank in range(len(shares)):
        hosts[chance.randrange(3) if seed % 2 else rank // 3].append(rank)
    plan = Plan((0, count), shares, [tree.cover((0, count), share) for share in shares])
    totals, _ = exchange(plan, list(hosts.values()), leaves)
    assert all(torch.equal(total, naive(leaves)) for total in totals)


@pytest.mark.parametrize(("per_host", "count"), [(2, 8), (3, 12), (4, 8)])
def test_two_hosts_send_each_other_one_gradient(per_host, count):
    plan, leaves = make_plan(count, (1.0,) * 2 * per_host), list(torch.ones(count, 384))
    hosts = [list(range(per_host)), list(range(per_host, 2 * per_host))]
    assert exchange(plan, hosts, leaves)[1] == 2 * leaves[0].nbytes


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
    routes = make_routes(make_plan(8, (1.0,) * 3), [[0], [1], [2]], sends_ahead=True)
    assert routes.waves == [{1: (3, 4)}, {0: (0, 2)}]
    assert routes.sums == [[(2, 3)], [(4, 6)], [(6, 8)]]
