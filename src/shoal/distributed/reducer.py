"""A replica's part of the sum: the whole subtrees within its share, each in a flat buffer."""

import itertools

import torch
from torch import Tensor

from shoal.common.linux import SegmentName
from shoal.distributed import tree
from shoal.distributed.layout import BufferPool, Layout, Piece
from shoal.distributed.plan import Plan, runs

Gradients = dict[int, Tensor]
"""Dense gradients by their parameter's index in the layout. An untouched parameter has none."""

BufferNames = list[SegmentName | None]


class Reducer:
    """Buckets are independent: each takes the share's micro-batches in order, at its own pace.

    `Communicator.reduce` then leaves the total in the last buffer, and never in a `.grad`.
    """

    def __init__(self, plan: Plan, rank: int, layout: Layout, pool: BufferPool) -> None:
        self.plan, self.layout = plan, layout
        self.nodes = plan.nodes[rank]
        self.buffers = pool.take(max(len(self.nodes), 1), layout)
        """One for each node, and always one for the total."""
        self.present = [bytearray(len(layout.parameters)) for _ in self.nodes]
        """For each node, which parameters have a gradient in it."""
        self._stacks: list[list[Gradients]] = [[] for _ in layout.buckets]
        self._last: Gradients = {}

    @property
    def buffer_names(self) -> BufferNames:
        return [buffer.name for buffer in self.buffers]

    @property
    def total(self) -> list[Tensor]:
        return self.buffers[-1].views(self.layout)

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

    def keep_last(self, gradients: Gradients) -> None:
        """In place of adding the share's last micro-batch. All terms of the last node are kept, so
        that `restore` can write it again after a total has taken its place."""
        self._last = gradients
        for terms in (gradients, *(terms for stack in self._stacks for terms in stack)):
            for index in terms:
                self.present[-1][index] = True

    def store_last(self, index: int, terms: list[Tensor]) -> None:
        """Writes one parameter's part of the last node, and uses nothing up. The `terms` add up to
        its gradient in the last micro-batch."""
        stack = self._stacks[self.layout.bucket_of[index]]
        terms, view = [*(sums[index] for sums in stack if index in sums), *terms], self.total[index]
        with torch.no_grad():
            if not terms:
                self.layout.place(index).of(self.buffers[-1].memory).fill_(-0.0)
                return
            right = terms.pop()
            if not terms:
                view.copy_(right)
            while terms:
                right = torch.add(terms.pop(), right, out=view)

    def restore(self, wanted: bytes) -> None:
        """Writes those parts of the last node from what `keep_last` kept, and lets go of that."""
        for index in itertools.compress(range(len(wanted)), wanted):
            self.store_last(index, [self._last[index]] if index in self._last else [])
        self._last, self._stacks = {}, []

    def pad(self, present: bytes, only: tree.Node | None = None) -> None:
        """Fills in what other nodes have and these lack, with the one value that changes no sum."""
        for node, buffer, own in zip(self.nodes, self.buffers, self.present, strict=False):
            for index, (wanted, held) in enumerate(zip(present, own, strict=True)):
                if wanted and not held and only in (None, node):
                    self.layout.place(index).of(buffer.memory).fill_(-0.0)

    def scale(self, present: bytes, factor: float) -> None:
        """For totals that were added up before the factor was known."""
        for bucket in self.layout.buckets if factor != 1 else ():
            for span in runs(bucket.spans_of(present)):
                Piece(*span, bucket.dtype).of(self.buffers[-1].memory).mul_(factor)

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
