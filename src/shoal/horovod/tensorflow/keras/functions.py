"""Collectives on plain values, and loading a model to go on training it."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from shoal.horovod.collectives.protocol import Op
from shoal.horovod.tensorflow import mpi_ops
from shoal.horovod.tensorflow.compression import Compression, Compressor
from shoal.horovod.tensorflow.gradients import DistributedOptimizer


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Op | None = None,
    compression: type[Compressor] = Compression.none,
) -> Any:
    scales = prescale_factor, postscale_factor
    return _plain(mpi_ops.allreduce(value, average, "", "", compression, op, *scales, name))


def allgather(value: Any, name: str | None = None) -> Any:
    return _plain(mpi_ops.allgather(value, name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return _plain(mpi_ops.broadcast(value, root_rank, name))


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: type[Compressor] = Compression.none,
) -> Any:
    """With its optimizer made distributed."""
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None):
        DistributedOptimizer(model.optimizer, compression=compression)
    return model


def _plain(tensor: Any) -> Any:
    return tensor.numpy() if tf.executing_eagerly() else tensor
