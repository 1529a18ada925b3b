"""Who adds what in one step. Every replica works out the same plan, before anything is computed.

No plan can change the bits, since each value is summed along the same tree whoever adds it.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.distributed import tree
from shoal.distributed.shares import arrange, split
from shoal.distributed.tree import Node

ALIGNMENT = 64
"""That of a fresh tensor. Some kernels round differently on other addresses."""

Span = tuple[int, int]
"""Bytes of a flat buffer, from the first up to, and not including, the second."""


@dataclass(frozen=True)
class Plan:
    root: Node
    shares: list[range]
    """By rank, the micro-batches that it computes."""
    nodes: list[list[Node]]
    """By rank, the whole subtrees of its share, which it adds up by itself."""


@functools.lru_cache(maxsize=16)
def make_plan(micro_batches: int, paces: tuple[float, ...], order: tuple[int, ...] = ()) -> Plan:
    """`paces` are the replicas' seconds per micro-batch, by rank. Across hosts, `order` has the
    ranks host by host."""
    root, shares = (0, micro_batches), split(micro_batches, paces)
    if order:
        shares = arrange(shares, paces, order)
    return Plan(root, shares, [tree.cover(root, share) for share in shares])


def runs(spans: Iterable[Span]) -> list[Span]:
    """The same bytes, with spans that touch made one."""
    joined: list[Span] = []
    for start, stop in spans:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
