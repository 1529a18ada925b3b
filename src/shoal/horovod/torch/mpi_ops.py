"""The collectives. Those that return a new tensor at once are differentiable.

The functions, and the module's name, are Horovod's, with its order of arguments.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.horovod.collectives.protocol import Kind, Op
from shoal.horovod.common import basics, calls
from shoal.horovod.common.api import *  # noqa: F403 (Horovod has these names here too)
from shoal.horovod.common.calls import Adasum, Average, Handle, Sum
from shoal.horovod.common.process_sets import ProcessSet, global_process_set
from shoal.horovod.torch.compression import Compression, Compressor

T = TypeVar("T")
Transform = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_first: Callable[[Sequence[Tensor]], Tensor] = itemgetter(0)


def poll(handle: Handle[Any]) -> bool:
    return handle.is_done()


def synchronize(handle: Handle[T]) -> T:
    return handle.wait()


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    op, scales = calls.choose_op(op, average), (prescale_factor, postscale_factor)
    return calls.reduce(Kind.ALLREDUCE, tensors, name, op, scales, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    op, scales = calls.choose_op(op, average), (prescale_factor, postscale_factor)
    return calls.reduce(Kind.ALLREDUCE, tensors, name, op, scales, process_set, into=tensors)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    op, rest = calls.choose_op(op, average), (prescale_factor, postscale_factor, process_set)

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return grouped_allreduce_async(inputs, None, name, op, *rest).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        if op not in (Sum, Average, Adasum):
            raise UsageError(f"an allreduce with op={op.value} has no gradient")
        return grouped_allreduce(gradients, None, _gradient_of(name), Compression.none, op, *rest)

    return _compressed(compression, tensors, forward, backward)


def grouped_allreduce_(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, *args, **kwargs).wait()


def allreduce(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grouped_allreduce([tensor], *args, **kwargs)[0]


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return allreduce_async_(tensor, *args, **kwargs).wait()


def allreduce_async(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return grouped_allreduce_async([tensor], *args, **kwargs).then(_first)


def allreduce_async_(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return grouped_allreduce_async_([tensor], *args, **kwargs).then(_first)


def sparse_allreduce_async(
    tensor: Tensor, name: str, op: Op = Average, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Call the result to wait for it."""
    if op not in (Sum, Average):
        raise UsageError(f"a sparse tensor takes op=Sum or op=Average, not {op.value}")
    handle = calls.allgather([tensor._indices().T, tensor._values()], name, process_set)

    def wait() -> Tensor:
        (indices, values), (rows, _) = handle.wait()
        values = values / len(rows) if op is Average else values
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return wait


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[list[Tensor]]:
    return calls.allgather(tensors, name, process_set).then(itemgetter(0))


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    rows: list[list[int]] = []

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        results, rows[:] = calls.allgather(inputs, name, process_set).wait()
        return results

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        # The mean, as in Horovod, where every rank is taken to compute the same loss.
        means = grouped_allreduce(gradients, name=_gradient_of(name), process_set=process_set)
        place = process_set.rank() or 0
        return [
            mean.split(counts)[place].reshape(tensor.shape)
            for mean, counts, tensor in zip(means, rows, tensors, strict=True)
        ]

    return _differentiable(tensors, forward, backward)


def allgather(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grouped_allgather([tensor], *args, **kwargs)[0]


def allgather_async(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return grouped_allgather_async([tensor], *args, **kwargs).then(_first)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    return calls.broadcast([tensor], root_rank, name, process_set, in_place=False).then(_first)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    return calls.broadcast([tensor], root_rank, name, process_set, in_place=True).then(_first)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [broadcast_async(inputs[0], root_rank, name, process_set).wait()]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        mean = allreduce(gradients[0], name=_gradient_of(name), process_set=process_set)
        return [mean if basics.rank() == root_rank else torch.zeros_like(mean)]

    return _differentiable([tensor], forward, backward)[0]


def broadcast_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return broadcast_async_(tensor, *args, **kwargs).wait()


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor | tuple[Tensor, Tensor]]:
    """With `splits`, the result comes with the number of rows that each rank sent."""
    handle = calls.alltoall(tensor, splits, name, process_set)
    return handle.then(lambda result: _with_splits(*result, splits))


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    received: list[int] = []

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        result, received[:] = calls.alltoall(inputs[0], splits, name, process_set).wait()
        return [result]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [alltoall(gradients[0], received, _gradient_of(name), process_set)[0]]

    return _with_splits(_differentiable([tensor], forward, backward)[0], received, splits)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[list[Tensor]]:
    op, scales = calls.choose_op(op, None), (prescale_factor, postscale_factor)
    return calls.reduce(Kind.REDUCESCATTER, tensors, name, op, scales, process_set)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    scales = prescale_factor, postscale_factor

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return grouped_reducescatter_async(inputs, name, op, process_set, *scales).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        if op not in (Sum, Average):
            raise UsageError(f"a reducescatter with op={op.value} has no gradient")
        factor = scales[0] * scales[1] * (len(process_set.ranks) if op is Sum else 1)  # As Horovod.
        return [g * factor for g in grouped_allgather(gradients, _gradient_of(name), process_set)]

    return _compressed(compression, tensors, forward, backward)


def reducescatter(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grouped_reducescatter([tensor], *args, **kwargs)[0]


def reducescatter_async(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return grouped_reducescatter_async([tensor], *args, **kwargs).then(_first)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Transform, backward: Transform, *tensors: Tensor) -> Any:
        ctx.collective = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.collective(gradients)


def _differentiable(
    tensors: Sequence[Tensor], forward: Transform, backward: Transform
) -> list[Tensor]:
    if any(getattr(tensor, "requires_grad", False) for tensor in tensors):
        return list(_Collective.apply(forward, backward, *tensors))  # type: ignore[no-untyped-call]
    return list(forward(tensors))


def _compressed(
    compression: type[Compressor],
    tensors: Sequence[Tensor],
    forward: Transform,
    backward: Transform,
) -> list[Tensor]:
    packed = [compression.compress(tensor) for tensor in tensors]
    results = _differentiable([tensor for tensor, _ in packed], forward, backward)
    return [compression.decompress(r, ctx) for r, (_, ctx) in zip(results, packed, strict=True)]


def _with_splits(result: Tensor, rows: list[int], splits: object) -> Tensor | tuple[Tensor, Tensor]:
    return result if splits is None else (result, torch.tensor(rows, dtype=torch.int32))


def _gradient_of(name: str | None) -> str:
    return f"gradient of {name or 'an unnamed tensor'}"
