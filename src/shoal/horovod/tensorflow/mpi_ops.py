"""The collectives. Tensors pass through the host's memory.

In a `tf.function` each is a stateful call into Python, so they run in the order of the program.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from shoal.errors import UsageError
from shoal.horovod.collectives.protocol import Kind, Op
from shoal.horovod.common import basics, calls
from shoal.horovod.common.api import *  # noqa: F403 (Horovod has these names here too)
from shoal.horovod.common.calls import Average, Sum
from shoal.horovod.common.process_sets import ProcessSet, global_process_set
from shoal.horovod.tensorflow import graphs
from shoal.horovod.tensorflow.compression import Compression, Compressor

Tensor = Any
Work = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
) -> list[Tensor]:
    chosen, scales = calls.choose_op(op, average), (prescale_factor, postscale_factor)

    def reduce(inputs: Sequence[Tensor], label: str | None) -> list[Tensor]:
        return _run(
            lambda own: calls.reduce(
                Kind.ALLREDUCE, own, label, chosen, scales, process_set
            ).wait(),
            inputs,
        )

    sparse = [isinstance(tensor, tf.IndexedSlices) for tensor in tensors]
    dense = [
        tf.convert_to_tensor(t)
        for t, is_sparse in zip(tensors, sparse, strict=True)
        if not is_sparse
    ]
    packed = [compression.compress(tensor) for tensor in dense]
    sums = _differentiable(
        [tensor for tensor, _ in packed],
        lambda inputs: reduce(inputs, name),
        lambda gradients: reduce(gradients, f"gradient of {name}"),
    )
    results = (compression.decompress(s, ctx) for s, (_, ctx) in zip(sums, packed, strict=True))
    return [
        _reduce_slices(tensor, chosen, name, process_set) if is_sparse else next(results)
        for tensor, is_sparse in zip(tensors, sparse, strict=True)
    ]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    scales = prescale_factor, postscale_factor
    return grouped_allreduce(
        [tensor], average, "", "", compression, op, *scales, process_set, name
    )[0]


def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    values = list(map(tf.convert_to_tensor, tensors))

    def gather(inputs: Sequence[Tensor]) -> list[Tensor]:
        return _run(
            lambda own: calls.allgather(own, name, process_set).wait()[0], inputs, any_rows=True
        )

    def own_parts(given: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs, means = given[: len(values)], given[len(values) :]
        rows = calls.allgather_object([len(torch.atleast_1d(t)) for t in inputs], name, process_set)
        return [
            mean.split(counts)[process_set.rank() or 0].reshape(own.shape)
            for own, mean, counts in zip(inputs, means, zip(*rows, strict=True), strict=True)
        ]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(gradients, name=f"gradient of {name}", process_set=process_set)
        return _run(own_parts, [*values, *means], like=values)

    return _differentiable(values, gather, backward)


def allgather(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grouped_allgather([tensor], *args, **kwargs)[0]


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        mean = allreduce(gradients[0], name=f"gradient of {name}", process_set=process_set)
        return [mean * tf.cast(rank_op() == root_rank, mean.dtype)]

    return _differentiable(
        [tf.convert_to_tensor(tensor)],
        lambda inputs: _broadcast(inputs, root_rank, name, process_set),
        backward,
    )[0]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    targets = list(variables)
    values = _broadcast(
        list(map(tf.convert_to_tensor, targets)), root_rank, "variables", process_set
    )
    for variable, value in zip(targets, values, strict=True):
        variable.assign(value)


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """With `splits`, the result comes with the number of rows that each rank sent."""

    def work(own: list[torch.Tensor]) -> list[torch.Tensor]:
        result, rows = calls.alltoall(own[0], own[1].tolist() or None, name, process_set).wait()
        return [result, torch.tensor(rows, dtype=torch.int32)]

    given = tf.cast([] if splits is None else splits, tf.int32)
    result, received = _run(work, [tf.convert_to_tensor(tensor), given], any_rows=True)
    return result if splits is None else (result, received)


def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: Op = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    values, context = compression.compress(tf.convert_to_tensor(tensor))
    scales = prescale_factor, postscale_factor

    def work(own: list[torch.Tensor]) -> list[torch.Tensor]:
        return calls.reduce(Kind.REDUCESCATTER, own, name, op, scales, process_set).wait()

    return compression.decompress(_run(work, [values], any_rows=True)[0], context)


def _as_op(read: Callable[[], int]) -> Callable[..., Tensor]:
    """Its value is read when the graph runs, and so follows an elastic job."""

    def op(name: str | None = None) -> Tensor:
        return tf.ensure_shape(tf.numpy_function(lambda: np.int32(read()), [], tf.int32), [])

    return op


rank_op, size_op = _as_op(basics.rank), _as_op(basics.size)
local_rank_op, local_size_op = _as_op(basics.local_rank), _as_op(basics.local_size)


def _broadcast(
    tensors: Sequence[Tensor], root: int, name: str | None, process_set: ProcessSet
) -> list[Tensor]:
    return _run(
        lambda own: calls.broadcast(own, root, name, process_set, in_place=False).wait(), tensors
    )


def _reduce_slices(slices: Any, op: Op, name: str | None, process_set: ProcessSet) -> Any:
    if op not in (Sum, Average):
        raise UsageError(f"a sparse tensor takes op=Sum or op=Average, not {op.value}")

    def work(own: list[torch.Tensor]) -> list[torch.Tensor]:
        (values, indices), (rows, _) = calls.allgather(own, name, process_set).wait()
        return [values / len(rows) if op is Average else values, indices]

    values, indices = _run(work, [slices.values, slices.indices], any_rows=True)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def _differentiable(
    tensors: Sequence[Tensor],
    forward: Callable[[Sequence[Tensor]], list[Tensor]],
    backward: Callable[[Sequence[Tensor]], list[Tensor]],
) -> list[Tensor]:
    if not any(tensor.dtype.is_floating for tensor in tensors):
        return forward(tensors)

    def with_gradient(*inputs: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        results = forward(inputs)

        def gradient(*gradients: Tensor) -> list[Tensor]:
            # A group may hold whole numbers too, which have none.
            pairs = zip(gradients, results, strict=True)
            return backward(
                [
                    tf.convert_to_tensor(g) if r.dtype.is_floating else tf.zeros_like(r)
                    for g, r in pairs
                ]
            )

        return results, gradient

    return list(tf.nest.flatten(tf.custom_gradient(with_gradient)(*tensors)))


def _run(
    work: Work,
    tensors: Sequence[Tensor],
    *,
    any_rows: bool = False,
    like: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """The results have the types and shapes of `tensors`, or of `like`."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        graphs.refuse("a collective with eager execution disabled")
    models = tensors if like is None else like
    if not tensors:
        return []
    caller = threading.current_thread()  # A graph runs on TensorFlow's threads, on its behalf.

    def on_arrays(*arrays: Any) -> list[Any]:
        basics.world().engine.expect_calls_from(caller)
        return list(map(_to_numpy, work(list(map(_to_torch, arrays)))))

    if tf.executing_eagerly():
        return list(map(tf.convert_to_tensor, on_arrays(*(t.numpy() for t in tensors))))
    results = tf.nest.flatten(
        tf.numpy_function(on_arrays, list(tensors), [t.dtype for t in models])
    )
    for result, model in zip(results, models, strict=True):
        is_open = any_rows and model.shape.rank is not None
        result.set_shape([None, *model.shape[1:]] if is_open else model.shape)
    return list(results)


def _to_torch(array: Any) -> torch.Tensor:
    values = np.require(array, requirements=("C", "W"))
    if values.dtype == tf.bfloat16.as_numpy_dtype:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    if values.dtype.kind not in "biufc":
        raise UsageError("collectives take numbers; for text, use broadcast_object")
    return torch.from_numpy(values)


def _to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(tf.bfloat16.as_numpy_dtype)
    return tensor.numpy()
