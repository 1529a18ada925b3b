"""A replica's part of the sum: the whole subtrees within its share, each in a flat buffer."""

import torch
from torch import Tensor

from shoal.common.linux import SegmentName
from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout, Piece
from shoal.distributed.plan import Plan

Gradients = dict[int, Tensor]
"""Dense gradients by their parameter's index in the layout. An untouched parameter has none."""

BufferNames = list[SegmentName | None]


class Reducer:
    """Buckets are independent: each takes the share's micro-batches in order, at its own pace.

    `Communicator.reduce` then leaves the total in the first buffer, and never in a `.grad`.
    """

    def __init__(self, plan: Plan, rank: int, layout: Layout, pool: BufferPool) -> None:
        self.plan, self.layout = plan, layout
        self.nodes = plan.nodes[rank]
        self.buffers = pool.take(max(len(self.nodes), 1), layout)
        """One for each node, and always a first."""
        self.present = [bytearray(len(layout.parameters)) for _ in self.nodes]
        """For each node, which parameters have a gradient in it."""
        self._stacks: list[list[Gradients]] = [[] for _ in layout.buckets]

    @property
    def buffer_names(self) -> BufferNames:
        return [buffer.name for buffer in self.buffers]

    @property
    def total(self) -> list[Tensor]:
        return self.buffers[0].views(self.layout)

    def add(self, leaf: int, bucket: int, gradients: Gradients) -> None:
        """Takes one bucket of a micro-batch's gradients. Its tensors are used up."""
        number, node = next(found for found in enumerate(self.nodes) if leaf < found[1][1])
        stack, completes_node = self._stacks[bucket], leaf == node[1] - 1
        stack.append(gradients)
        for _ in range(tree.merges_after(node, leaf)):
            if completes_node and len(stack) == 2:
                break  # The last addition writes straight into the buffer.
            add_into(stack[-2], stack.pop())
        if completes_node:
            self._store(number, stack.pop(), stack.pop() if stack else {})

    def add_all(self, leaf: int, gradients: Gradients) -> None:
        for number, bucket in enumerate(self.layout.buckets):
            self.add(leaf, number, {i: gradients.pop(i) for i in bucket.spans if i in gradients})

    def pad(self, present: bytes) -> None:
        """Fills in what other nodes have and these lack, with the one value that changes no sum."""
        for buffer, own in zip(self.buffers, self.present, strict=False):
            for index, (wanted, held) in enumerate(zip(present, own, strict=True)):
                if wanted and not held:
                    self.layout.place(index).of(buffer.memory).fill_(-0.0)

    def scale(self, present: bytes, factor: float) -> None:
        """All that is left to do when one replica computed the whole tree."""
        for bucket in self.layout.buckets if factor != 1 else ():
            for span in self.plan.slices(bucket.spans_of(present), self.layout.size)[0]:
                Piece(*span, bucket.dtype).of(self.buffers[0].memory).mul_(factor)

    def _store(self, node: int, right: Gradients, left: Gradients) -> None:
        views = self.buffers[node].views(self.layout)
        for index in left.keys() | right.keys():
            self.present[node][index] = True
        for index in left.keys() & right.keys():
            torch.add(left.pop(index), right.pop(index), out=views[index])
        if alone := left | right:
            torch._foreach_copy_([views[index] for index in alone], list(alone.values()))


def add_into(total: Gradients, more: Gradients) -> None:
    if both := [index for index in more if index in total]:
        torch._foreach_add_([total[index] for index in both], [more.pop(index) for index in both])
    total.update(more)
