"""Collectives on torch tensors and on objects, as both front ends issue them."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import cloudpickle
import torch
from msgspec.structs import replace
from torch import Tensor

from shoal.errors import UsageError
from shoal.horovod.collectives.algorithms import shares
from shoal.horovod.collectives.engine import Finish
from shoal.horovod.collectives.protocol import Kind, Op, Order, Part, Request
from shoal.horovod.common import basics
from shoal.horovod.common.process_sets import ProcessSet, global_process_set
from shoal.training.state.tensors import dtype_name

T = TypeVar("T")
U = TypeVar("U")

Average, Sum, Adasum, Min, Max, Product = Op.AVERAGE, Op.SUM, Op.ADASUM, Op.MIN, Op.MAX, Op.PRODUCT


class Handle(Generic[T]):
    """A collective that is under way."""

    def __init__(self, is_done: Callable[[], bool], wait: Callable[[], T]) -> None:
        self.is_done, self.wait = is_done, wait

    def then(self, convert: Callable[[T], U]) -> "Handle[U]":
        return Handle(self.is_done, lambda: convert(self.wait()))


def choose_op(op: Op | None, average: bool | None) -> Op:
    if op is not None and average is not None:
        raise UsageError("give either op or average, not both")
    if op is not None and not isinstance(op, Op):
        raise UsageError(f"op is one of hvd.{', hvd.'.join(o.value for o in Op)}, not {op!r}")
    return op or (Sum if average is False else Average)


def reduce(
    kind: Kind,
    tensors: Sequence[Tensor],
    name: str | None,
    op: Op,
    scales: tuple[float, float],
    process_set: ProcessSet,
    *,
    into: Sequence[Tensor] | None = None,
    labels: Sequence[str] = (),
) -> Handle[list[Tensor]]:
    """An allreduce or a reducescatter. `scales` apply before and after it."""
    inputs, (before, after) = _checked(kind, tensors), scales
    for tensor in inputs:
        is_unordered = tensor.is_complex() and op in (Min, Max)
        is_inexact = op is Adasum and (kind is Kind.REDUCESCATTER or not tensor.is_floating_point())
        if is_unordered or is_inexact or (tensor.dtype is torch.bool and op is Average):
            raise UsageError(f"there is no {kind.value} with op={op.value} of {tensor.dtype}")
    if before != 1:
        inputs = [_scaled(tensor, before) for tensor in inputs]
    if into is None:
        into = [_room_for(kind, tensor, process_set) for tensor in inputs]

    def finish(results: list[Tensor], _: Order) -> list[Tensor]:
        for result, target in zip(results, into, strict=True):
            _store(result, target, after, divisor)
        return list(into)

    divisor = _count(process_set) if op is Average else 1
    return _issue(Request(kind, op=op), name, inputs, process_set, finish, labels)


def broadcast(
    tensors: Sequence[Tensor],
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    in_place: bool,
    labels: Sequence[str] = (),
) -> Handle[list[Tensor]]:
    inputs, is_root = _checked(Kind.BROADCAST, tensors), _is_root(root_rank, process_set)
    targets = list(tensors) if in_place else [torch.empty_like(tensor) for tensor in inputs]

    def finish(results: list[Tensor], _: Order) -> list[Tensor]:
        if not (in_place and is_root):
            for result, target in zip(results, targets, strict=True):
                _store(result, target)
        return targets

    request = Request(Kind.BROADCAST, root=int(root_rank))
    return _issue(request, name, inputs, process_set, finish, labels)


def allgather(
    tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> Handle[tuple[list[Tensor], list[list[int]]]]:
    """The results, and for each the rows that each rank gave."""
    inputs = [torch.atleast_1d(tensor) for tensor in _checked(Kind.ALLGATHER, tensors)]

    def finish(results: list[Tensor], order: Order) -> tuple[list[Tensor], list[list[int]]]:
        rows = [[theirs.parts[i].shape[0] for theirs in order.requests] for i in range(len(inputs))]
        return list(map(_own, results, inputs)), rows

    return _issue(Request(Kind.ALLGATHER), name, inputs, process_set, finish)


def alltoall(
    tensor: Tensor, splits: Sequence[int] | None, name: str | None, process_set: ProcessSet
) -> Handle[tuple[Tensor, list[int]]]:
    """The result, and the rows that came from each rank."""
    (values,), count = _checked(Kind.ALLTOALL, [tensor]), len(process_set.ranks)
    if splits is None and len(values) % count:
        raise UsageError(f"alltoall cannot split {len(values)} rows evenly by {count}; give splits")
    rows = shares(len(values), count) if splits is None else [int(split) for split in splits]
    if len(rows) != count or min(rows) < 0 or sum(rows) != len(values):
        raise UsageError(f"alltoall needs {count} splits that add up to {len(values)}, not {rows}")
    place = process_set.rank() or 0

    def finish(results: list[Tensor], order: Order) -> tuple[Tensor, list[int]]:
        return _own(results[0], values), [theirs.splits[place] for theirs in order.requests]

    return _issue(Request(Kind.ALLTOALL, splits=tuple(rows)), name, [values], process_set, finish)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    _issue(Request(Kind.BARRIER), None, [], process_set, lambda *_: None).wait()


def join(device: int = -1) -> int:
    """Add zeros to the others' sums until all have joined. Returns the last rank to do so."""
    request = Request(Kind.JOIN)
    return _issue(request, None, [], global_process_set, lambda _, o: o.last_to_join).wait()


def share(payload: bytes, name: str | None, process_set: ProcessSet, root: int = 0) -> list[bytes]:
    def finish(_: list[Tensor], order: Order) -> list[bytes]:
        return [theirs.payload for theirs in order.requests]

    request = Request(Kind.SHARE, root=root, payload=payload)
    return _issue(request, name, [], process_set, finish).wait()


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    is_root = _is_root(root_rank, process_set)
    payload = b"".join(
        share(cloudpickle.dumps(obj) if is_root else b"", name, process_set, int(root_rank))
    )
    return obj if is_root or not payload else pickle.loads(payload)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    return list(map(pickle.loads, share(cloudpickle.dumps(obj), name, process_set)))


def _issue(
    request: Request,
    name: str | None,
    tensors: list[Tensor],
    process_set: ProcessSet,
    finish: Finish[T],
    labels: Sequence[str] = (),
) -> Handle[T]:
    engine = basics.world().engine
    labels = labels or [f"tensor {i}" if len(tensors) > 1 else "" for i in range(len(tensors))]
    parts = tuple(
        Part(label, dtype_name(tensor.dtype), tuple(tensor.shape), not tensor.is_cpu)
        for label, tensor in zip(labels, tensors, strict=True)
    )
    named = replace(request, name=str(name or ""), ranks=process_set._for_a_request(), parts=parts)
    call = engine.issue(named, tensors, finish)
    return Handle(call.done.is_set, lambda: engine.wait(call))


def _checked(kind: Kind, tensors: Sequence[Tensor]) -> list[Tensor]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{kind.value} takes tensors, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise UsageError(f"{kind.value} takes dense tensors; see sparse_allreduce_async")
        if tensor.ndim == 0 and kind in (Kind.ALLTOALL, Kind.REDUCESCATTER):
            raise UsageError(f"{kind.value} divides the first dimension, and a scalar has none")
    return [tensor.detach() for tensor in tensors]


def _is_root(root_rank: int, process_set: ProcessSet) -> bool:
    if root_rank not in process_set.ranks:
        raise UsageError(
            f"the root rank {root_rank} is not among the {len(process_set.ranks)} ranks"
        )
    return root_rank == basics.rank()


def _count(process_set: ProcessSet) -> int:
    """Of the ranks that take part, which for a newcomer is itself alone."""
    return 1 if basics.world().engine.is_alone else len(process_set.ranks)


def _room_for(kind: Kind, tensor: Tensor, process_set: ProcessSet) -> Tensor:
    if kind is Kind.ALLREDUCE or _count(process_set) == 1:
        return torch.empty_like(tensor)
    rows = shares(len(tensor), _count(process_set))[process_set.rank() or 0]
    return tensor.new_empty((rows, *tensor.shape[1:]))


def _own(result: Tensor, given: Tensor) -> Tensor:
    """With no other rank, the algorithm's result is the very tensor that it was given."""
    return result.to(given.device, copy=result is given)


def _store(result: Tensor, target: Tensor, scale: float = 1, divisor: int = 1) -> None:
    # Through `data`, since autograd must not take this for a change to a saved tensor.
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target = target.data
        if scale == divisor == 1:
            target.copy_(result)
        elif scale != 1:
            target.copy_(_scaled(result, scale / divisor))
        elif not (target.is_floating_point() or target.is_complex()):
            target.copy_(torch.div(result, divisor, rounding_mode="trunc"))
        elif (result.dtype, result.device) == (target.dtype, target.device):
            torch.div(result, divisor, out=target)
        else:
            target.copy_(result).mul_(1 / divisor)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    """As in Horovod: half precision in float32, and integers in float64, cut towards zero."""
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    working = torch.promote_types(tensor.dtype, torch.float64 if is_whole else torch.float32)
    return (tensor.to(working) * factor).to(tensor.dtype)
