"""However micro-batches are shared out, they are added in one order."""

import itertools
import random

import pytest
import torch

from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout
from shoal.distributed.plan import Plan
from shoal.distributed.reducer import Reducer
from shoal.distributed.shares import Balancer, split

CPU = torch.device("cpu")


def naive(values):
    middle = (len(values) + 1) // 2
    return values[0] if len(values) == 1 else naive(values[:middle]) + naive(values[middle:])


def random_shares(chance, count):
    cuts = sorted(chance.randint(0, count) for _ in range(chance.randrange(count + 1)))
    return list(itertools.starmap(range, itertools.pairwise([0, *cuts, count])))


@pytest.mark.parametrize("count", range(1, 34))
def test_partial_sums_fold_to_the_naive_sum(count):
    chance = random.Random(count)
    torch.manual_seed(count)
    types = torch.float32, torch.float64  # A bucket each.
    leaves = [
        [torch.randn(50, dtype=dtype) * 10.0 ** chance.randint(-3, 3) for dtype in types]
        for _ in range(count)
    ]
    root, shares = (0, count), random_shares(chance, count)
    plan = Plan(root, shares, [tree.cover(root, share) for share in shares])
    layout, sums = Layout(leaves[0], CPU), [{}, {}]
    for rank, share in enumerate(shares):
        reducer = Reducer(plan, rank, layout, BufferPool(CPU))
        turns, waiting = [0, 1] * len(share), [iter(share), iter(share)]
        chance.shuffle(turns)  # Either bucket may run ahead.
        for bucket in turns:
            leaf = next(waiting[bucket])
            reducer.add(leaf, bucket, {bucket: leaves[leaf][bucket].clone()})
        assert len(reducer.nodes) <= 2 * count.bit_length()
        for node, buffer in zip(reducer.nodes, reducer.buffers, strict=False):
            sums[0][node], sums[1][node] = buffer.views(layout)
    for of_one, values in zip(sums, zip(*leaves, strict=True), strict=True):
        assert torch.equal(tree.fold(root, of_one, torch.add), naive(values))


@pytest.mark.parametrize("seed", range(30))
def test_a_split_is_whole_and_no_single_move_improves_it(seed):
    chance = random.Random(seed)
    count, paces = (
        chance.randint(1, 40),
        [chance.uniform(1, 5) for _ in range(chance.randint(1, 9))],
    )
    shares = split(count, tuple(paces))
    assert list(itertools.chain(*shares)) == list(range(count))
    assert 0 in shares[0]
    times = [(len(share) * pace, len(share)) for share, pace in zip(shares, paces, strict=True)]
    longest, size = max(times)
    assert size == 1 or all(t + pace >= longest for (t, _), pace in zip(times, paces, strict=True))


def test_shares_follow_a_straggler_and_its_recovery_but_not_a_hiccup():
    balancer = Balancer(2)

    def shares_after(measurements):
        found = [balancer.observe(8, paces) for paces in measurements]
        return [[len(share) for share in split(8, paces)] for paces in found if paces]

    assert shares_after([(1, 1)] * 5 + [(1, 9)] + [(1, 1)] * 5) == []
    assert shares_after([(1, 3)] * 9) == [[6, 2]]
    assert shares_after([(1, 1)] * 9) == [[4, 4]]
