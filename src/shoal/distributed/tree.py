"""The one order in which a step's micro-batches are added.

Floating-point addition is not associative, so the order must not depend on who computed what.
The tree halves the range of micro-batches again and again; a node is the range below it.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Node = tuple[int, int]
"""Micro-batches from the first number up to, and not including, the second."""

T = TypeVar("T")


def halves(node: Node) -> tuple[Node, Node]:
    start, stop = node
    middle = (start + stop + 1) // 2
    return (start, middle), (middle, stop)


def cover(node: Node, share: range) -> list[Node]:
    """The largest subtrees of `node` that lie whole within `share`, left to right."""
    start, stop = node
    if not share or stop <= share.start or share.stop <= start:
        return []
    if share.start <= start and stop <= share.stop:
        return [node]
    return [part for half in halves(node) for part in cover(half, share)]


def join(node: Node, held: Collection[Node]) -> list[Node]:
    """The largest subtrees of `node` that can be added up from the `held` ones, left to right."""
    if node in held:
        return [node]
    if not (held := [part for part in held if node[0] <= part[0] < node[1]]):
        return []
    parts = [part for half in halves(node) for part in join(half, held)]
    return [node] if tuple(parts) == halves(node) else parts


def fold(node: Node, sums: Mapping[Node, T], add: Callable[[T, T], T]) -> T:
    """The sum of `node`, given the sums of subtrees that cover it."""
    if node in sums:
        return sums[node]
    left, right = halves(node)
    return add(fold(left, sums, add), fold(right, sums, add))


def merges_after(node: Node, leaf: int) -> int:
    """How many subtrees of `node` end with `leaf`, the leaf itself aside.

    Whoever pushes leaves on a stack in order, and after each adds the top two this many times,
    computes `fold` while holding only one sum per level.
    """
    merges = 0
    while node[1] - node[0] > 1:
        merges += node[1] - 1 == leaf
        left, right = halves(node)
        node = left if leaf < left[1] else right
    return merges
