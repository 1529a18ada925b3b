"""Moving the tensors of one collective between the ranks that take part in it."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from shoal.distributed import tree
from shoal.distributed.communicator import Communicator
from shoal.distributed.group import Group
from shoal.distributed.layout import BufferPool, Layout, Piece
from shoal.distributed.plan import make_plan
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.shared_memory import Mappings
from shoal.distributed.transport import Receive, Send
from shoal.horovod.collectives.protocol import Kind, Op, Request

_CPU = torch.device("cpu")
_TIMEOUT = timedelta(minutes=10)
"""Ranks have agreed on a collective before they move its tensors."""
_FOLDS: dict[Op, Callable[[Tensor, Tensor], Tensor]] = {
    Op.SUM: torch.add,
    Op.AVERAGE: torch.add,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.PRODUCT: torch.mul,
}

Transfers = list[tuple[int, Tensor]]
"""Contiguous tensors on the CPU, each with the rank that it goes to or comes from."""


class Algorithms:
    """A sum over all ranks takes the path of Shoal's own gradients: shared memory, gloo or NCCL.
    Everything else goes from rank to rank over gloo. Ranks are always combined in one order."""

    def __init__(self, group: Group, host: str, nodes: Sequence[str]) -> None:
        """Collective. `nodes` has each rank's."""
        self._group, self._host, self._rank, self._nodes = group, host, group.rank, nodes
        others = frozenset(range(group.size)) - {group.rank}
        self._wire = ProcessGroupTransport(group, others, _CPU, host, _TIMEOUT) if others else None
        self._communicators: dict[torch.device, tuple[Communicator, BufferPool]] = {}

    def close(self) -> None:
        self._group.close()
        if self._wire:
            self._wire.close()
        for communicator, _ in list(self._communicators.values()):
            communicator.close()

    def move(self, requests: Sequence[Request], tensors: list[Tensor]) -> list[Tensor]:
        """`tensors` are only read. The results may be views, which hold until the next call."""
        first = requests[0]
        members = first.ranks or tuple(range(self._group.size))
        if len(members) == 1 or not tensors:
            return tensors
        is_sum = first.kind is Kind.ALLREDUCE and first.op in (Op.SUM, Op.AVERAGE)
        if is_sum and not first.ranks and len({tensor.device for tensor in tensors}) == 1:
            return self._sum_over_all(tensors)
        own = [tensor.resolve_conj().resolve_neg().contiguous().cpu() for tensor in tensors]
        match first.kind:
            case Kind.BROADCAST:
                return self._broadcast(members, own, first.root)
            case Kind.ALLGATHER:
                rows = (
                    [request.parts[i].shape[0] for request in requests] for i in range(len(own))
                )
                return [self._gather(members, *each) for each in zip(own, rows, strict=True)]
            case Kind.ALLTOALL:
                place = members.index(self._rank)
                inbound = [request.splits[place] for request in requests]
                return [
                    self._all_to_all(members, own[0].split(list(requests[place].splits)), inbound)
                ]
            case Kind.REDUCESCATTER:
                return [self._reduce_scatter(members, tensor, first.op) for tensor in own]
        if first.op is Op.ADASUM:
            return self._adasum(members, own, by_node=_is_on_gpus(first))
        return [self._reduce(members, tensor, first.op) for tensor in own]

    def _sum_over_all(self, tensors: list[Tensor]) -> list[Tensor]:
        group, device = self._group, tensors[0].device
        if device not in self._communicators:
            self._communicators[device] = (
                Communicator(group, device, self._host, Mappings()),
                BufferPool(device),
            )
        communicator, pool = self._communicators[device]
        # Row-major, since ranks need not keep a tensor in the same memory format.
        shapes = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors]
        plan = make_plan(group.size, (1.0,) * group.size)
        reducer = Reducer(plan, group.rank, Layout(shapes, device), pool)
        reducer.add_all(group.rank, dict(enumerate(tensors)))
        names = group.share(reducer.buffer_names, BufferNames)
        communicator.reduce(reducer, names, b"\1" * len(tensors), 1)
        group.barrier()  # Nobody reads this rank's buffer any more.
        return reducer.total

    def _reduce(self, members: Sequence[int], tensor: Tensor, op: Op) -> Tensor:
        flat = tensor.reshape(-1)
        own_slice = self._reduce_scatter(members, flat, op)
        return self._gather(members, own_slice, shares(len(flat), len(members))).view(tensor.shape)

    def _reduce_scatter(self, members: Sequence[int], tensor: Tensor, op: Op) -> Tensor:
        rows = shares(len(tensor), len(members))
        inbound = [rows[members.index(self._rank)]] * len(members)
        parts: Sequence[Tensor] = self._all_to_all(members, tensor.split(rows), inbound).split(
            inbound
        )
        leaves = {(place, place + 1): part for place, part in enumerate(parts)}
        return tree.fold((0, len(members)), leaves, _FOLDS[op])

    def _gather(self, members: Sequence[int], tensor: Tensor, rows: list[int]) -> Tensor:
        return self._all_to_all(members, [tensor] * len(members), rows)

    def _all_to_all(
        self, members: Sequence[int], outbound: Sequence[Tensor], rows: list[int]
    ) -> Tensor:
        """Send each member its tensor, and return what they sent, one below the other."""
        place = members.index(self._rank)
        result = outbound[0].new_empty((sum(rows), *outbound[0].shape[1:]))
        inbound = result.split(rows)
        inbound[place].copy_(outbound[place])
        others = [(i, rank) for i, rank in enumerate(members) if i != place]
        self._swap([(r, outbound[i]) for i, r in others], [(r, inbound[i]) for i, r in others])
        return result

    def _broadcast(self, members: Sequence[int], tensors: list[Tensor], root: int) -> list[Tensor]:
        """Each round doubles the number of ranks that have the values."""
        start = members.index(root)
        ring = [*members[start:], *members[:start]]
        place, distance = ring.index(self._rank), 1
        while distance < len(ring):
            if distance <= place < 2 * distance:
                tensors = self._receive_like(ring[place - distance], tensors)
            elif place < distance and place + distance < len(ring):
                self._swap([(ring[place + distance], tensor) for tensor in tensors], [])
            distance *= 2
        return tensors

    def _adasum(
        self, members: Sequence[int], tensors: list[Tensor], *, by_node: bool
    ) -> list[Tensor]:
        """Horovod averages a node's GPUs first, and programs scale their learning rate for that."""
        firsts: dict[object, int] = {}
        for rank in members:
            firsts.setdefault(self._nodes[rank] if by_node else rank, rank)
        if by_node:
            near = [rank for rank in members if self._nodes[rank] == self._nodes[self._rank]]
            tensors = [self._reduce(near, tensor, Op.SUM) / len(near) for tensor in tensors]
        if self._rank in firsts.values():
            tensors = self._adasum_into_the_first(list(firsts.values()), tensors)
        return self._broadcast(members, tensors, members[0])

    def _adasum_into_the_first(self, members: Sequence[int], tensors: list[Tensor]) -> list[Tensor]:
        """Neighbours are combined in pairs, then pairs of those, and so on."""
        place, distance = members.index(self._rank), 1
        while distance < len(members):
            if place % (2 * distance):
                self._swap([(members[place - distance], tensor) for tensor in tensors], [])
                break
            if place + distance < len(members):
                theirs = self._receive_like(members[place + distance], tensors)
                tensors = list(map(_adaptive_sum, tensors, theirs))
            distance *= 2
        return tensors

    def _receive_like(self, rank: int, tensors: list[Tensor]) -> list[Tensor]:
        inboxes = [tensor.new_empty(tensor.shape) for tensor in tensors]
        self._swap([], [(rank, inbox) for inbox in inboxes])
        return inboxes

    def _swap(self, outbound: Transfers, inbound: Transfers) -> None:
        assert self._wire is not None
        sends = [Send(rank, _bytes(tensor)) for rank, tensor in outbound if tensor.numel()]
        receives = [
            Receive(rank, None, Piece(0, tensor.nbytes, torch.uint8), _bytes(tensor))
            for rank, tensor in inbound
            if tensor.numel()
        ]
        self._wire.swap(sends, receives)()


def shares(rows: int, ranks: int) -> list[int]:
    """As even as can be, with the larger ones first."""
    return [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]


def _is_on_gpus(request: Request) -> bool:
    return all(part.on_gpu for part in request.parts)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _adaptive_sum(first: Tensor, second: Tensor) -> Tensor:
    """The sum of orthogonal vectors, and the mean of parallel ones."""
    a, b = first.double(), second.double()
    overlap = (a * b).sum()

    def weighted(vector: Tensor) -> Tensor:
        square = vector.square().sum()
        return vector * (1 - overlap / (2 * square)) if square else vector

    return (weighted(a) + weighted(b)).to(first.dtype)
