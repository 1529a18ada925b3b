"""A replica's part of the sum: the whole subtrees within its share, each in a flat buffer."""

import itertools

import torch
from torch import Tensor

from shoal.common.linux import SegmentName
from shoal.distributed import spill, tree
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
        count = max(len(self.nodes), 1)
        levels = max(((stop - start).bit_length() - 1 for start, stop in self.nodes), default=0)
        self._pool, self._wanted = pool, count + levels
        # The top of a stack is touched most often, and a finished node only once more.
        room = pool.room(self._wanted, layout)
        self._stack_room = min(levels, room - 1)
        self.buffers = pool.take(count, layout, spilled=count - (room - self._stack_room))
        """One for each node, and always one for the total."""
        self.present = [bytearray(len(layout.parameters)) for _ in self.nodes]
        """For each node, which parameters have a gradient in it."""
        self._stacks: list[list[Gradients]] = [[] for _ in layout.buckets]
        self._spilled = [0] * len(layout.buckets)
        """How many entries at the bottom of each stack are in host memory."""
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
        is_direct = completes_node and not self.buffers[number].is_spilled
        stack.append(gradients)
        for _ in range(tree.merges_after(node, leaf)):
            if self._spilled[bucket] == len(stack) - 1:
                self._spilled[bucket] -= 1
                self._add_to_spilled(stack[-2], stack.pop())
            elif is_direct and len(stack) == 2:
                break  # The last addition writes straight into the buffer.
            else:
                add_into(stack[-2], stack.pop())
        if completes_node:
            self._store(number, stack.pop(), stack.pop() if stack else {})
        elif len(stack) - self._spilled[bucket] > self._stack_room:
            deepest = stack[self._spilled[bucket]]
            for index in deepest:
                deepest[index] = spill.to_host(deepest[index])
            self._spilled[bucket] += 1

    def has_room_for(self, more: int) -> bool:
        """On the device, for so many gradients besides its own."""
        return self._pool.room(self._wanted + more, self.layout) == self._wanted + more

    def release(self) -> None:
        """Lets go of all its memory, so that another attempt has the room."""
        self.buffers, self._stacks, self._last = [], [], {}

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
        bucket, view = self.layout.bucket_of[index], self.total[index]
        entries = list(enumerate(self._stacks[bucket]))
        waiting = (
            spill.to_device(sums[index], view.device)
            if depth < self._spilled[bucket]
            else sums[index]
            for depth, sums in reversed(entries)
            if index in sums
        )
        with torch.no_grad():
            from_the_right = itertools.chain(reversed(terms), waiting)
            if (right := next(from_the_right, None)) is None:
                self.layout.place(index).of(self.buffers[-1].memory).fill_(-0.0)
                return
            for left in from_the_right:
                right = torch.add(left, right, out=view)
            if right is not view:
                view.copy_(right)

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

    def _add_to_spilled(self, total: Gradients, more: Gradients) -> None:
        """One tensor at a time comes back, and takes the place of the one that is added to it."""
        for index in total:
            total[index] = spill.to_device(total[index], self._pool.device)
            if index in more:
                total[index].add_(more.pop(index))
        total.update(more)

    def _store(self, node: int, right: Gradients, left: Gradients) -> None:
        views = self.buffers[node].views(self.layout)
        for index in left.keys() | right.keys():
            self.present[node][index] = True
        for index in left.keys() & right.keys():
            torch.add(left.pop(index), right.pop(index), out=views[index])
        if alone := left | right:
            targets = [views[index] for index in alone]
            torch._foreach_copy_(targets, list(alone.values()), non_blocking=True)


def add_into(total: Gradients, more: Gradients) -> None:
    if both := [index for index in more if index in total]:
        torch._foreach_add_([total[index] for index in both], [more.pop(index) for index in both])
    total.update(more)
