"""A replica's part of the sum: the whole subtrees within its share, one slab each."""

import torch
from msgspec import Struct
from torch import Tensor

from shoal.common.linux import SegmentName
from shoal.distributed import tree
from shoal.distributed.layout import Layout, FlatBuffer
from shoal.distributed.tree import Node

Gradients = dict[int, Tensor]
"""Dense gradients by their parameter's index in the layout. An untouched parameter has none."""


class Offer(Struct, array_like=True):
    """What one replica brings to an exchange."""

    nodes: list[Node]
    slabs: list[SegmentName | None]
    """One per node, and always a first, in which the total ends up."""


class BufferPool:
    """BufferPool are kept from step to step, and from group to group."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._slabs: list[FlatBuffer] = []

    def take(self, count: int, layout: Layout) -> list[FlatBuffer]:
        if self._slabs and len(self._slabs[0].memory) < layout.size:
            self._slabs = []
        size = len(self._slabs[0].memory) if self._slabs else layout.size
        self._slabs += [FlatBuffer(size, self.device) for _ in range(count - len(self._slabs))]
        return self._slabs[:count]

    def abandon(self) -> None:
        """After a broken exchange, a peer that wakes may still read from them or send to them."""
        self._slabs = []


class PartialSum:
    def __init__(self, layout: Layout, slabs: BufferPool, micro_batches: int, share: range) -> None:
        self.layout = layout
        self.root = (0, micro_batches)
        self.nodes = tree.cover(self.root, share)
        self.slabs = slabs.take(max(len(self.nodes), 1), layout)
        self.present: list[bytes] = []
        """For each finished node, which parameters have a gradient in it."""
        self._stack: list[Gradients] = []

    def add(self, leaf: int, gradients: Gradients) -> None:
        """Take the share's next micro-batch. Its tensors are used up."""
        node, slab = self.nodes[len(self.present)], self.slabs[len(self.present)]
        stack, completes_node = self._stack, leaf == node[1] - 1
        stack.append(gradients)
        for _ in range(tree.merges_after(node, leaf)):
            if completes_node and len(stack) == 2:
                break  # The last addition writes straight into the slab.
            add_into(stack[-2], stack.pop())
        if completes_node:
            self._seal(slab.views(self.layout))

    def offer(self) -> Offer:
        return Offer(self.nodes, [slab.name for slab in self.slabs])

    def pad(self, present: bytes) -> None:
        """Fill in what other nodes have and these lack, with the one value that changes no sum."""
        for slab, own in zip(self.slabs, self.present, strict=False):
            for index, (wanted, held) in enumerate(zip(present, own, strict=True)):
                if wanted and not held:
                    self.layout.place(index).of(slab.memory).fill_(-0.0)

    def scale(self, present: bytes, factor: float) -> None:
        """All that is left to do when one replica computed the whole tree."""
        if factor != 1:
            for piece in self.layout.slices(present, 1, self.layout.size)[0]:
                piece.of(self.slabs[0].memory).mul_(factor)

    def _seal(self, views: list[Tensor]) -> None:
        right = self._stack.pop()
        left = self._stack.pop() if self._stack else {}
        self.present.append(bytes(i in left or i in right for i in range(len(views))))
        for index in left.keys() & right.keys():
            torch.add(left.pop(index), right.pop(index), out=views[index])
        if alone := left | right:
            torch._foreach_copy_([views[index] for index in alone], list(alone.values()))


def add_into(total: Gradients, more: Gradients) -> None:
    if both := [index for index in more if index in total]:
        torch._foreach_add_([total[index] for index in both], [more.pop(index) for index in both])
    total.update(more)
