"""However micro-batches are shared out, they are added in one order."""

import itertools
import random

import pytest
import torch

from shoal.distributed import tree
from shoal.distributed.layout import Layout
from shoal.distributed.partial import PartialSum, BufferPool
from shoal.distributed.shares import Balancer, split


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
    leaves = [torch.randn(50) * 10.0 ** chance.randint(-3, 3) for _ in range(count)]
    layout, sums = Layout([leaves[0]]), {}
    for share in random_shares(chance, count):
        partial = PartialSum(layout, BufferPool(torch.device("cpu")), count, share)
        for index in share:
            partial.add(index, {0: leaves[index].clone()})
        assert len(partial.nodes) <= 2 * count.bit_length()
        for node, slab in zip(partial.nodes, partial.slabs, strict=False):
            sums[node] = slab.views(layout)[0]
    assert torch.equal(tree.fold((0, count), sums, torch.add), naive(leaves))


@pytest.mark.parametrize("seed", range(30))
def test_slices_cover_the_present_gradients_once(seed):
    chance = random.Random(seed)
    types = [torch.float32, torch.bfloat16, torch.float64]
    layout = Layout(
        [torch.empty(chance.randrange(300), dtype=chance.choice(types)) for _ in range(9)]
    )
    present = bytes([1, *(chance.random() < 0.7 for _ in range(8))])
    slices = layout.slices(present, chance.randint(1, 7), 256)

    def contents(pieces):
        return sorted((at, str(p.dtype)) for p in pieces for at in range(p.start, p.stop))

    wanted = contents(layout.place(index) for index in range(9) if present[index])
    assert contents(itertools.chain(*slices)) == wanted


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
