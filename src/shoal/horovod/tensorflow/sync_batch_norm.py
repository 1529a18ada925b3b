"""Batch normalization by the statistics of all ranks' batches together."""

from typing import Any

import keras
import tensorflow as tf

from shoal.horovod.common.calls import Sum
from shoal.horovod.tensorflow.mpi_ops import allreduce


class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """The ranks' batches may differ in size."""

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        values = tf.cast(inputs, tf.float64)  # In double precision, one round of sums is enough.
        counted = tf.ones_like(values)
        if mask is not None:
            counted *= tf.cast(mask, tf.float64)[..., None]
        terms = counted, counted * values, counted * values**2
        own = tf.stack([tf.reduce_sum(term, self._reduction_axes) for term in terms])
        count, first, second = tf.unstack(allreduce(own, op=Sum, name="SyncBatchNormalization"), 3)
        mean = tf.math.divide_no_nan(first, count)
        variance = tf.maximum(tf.math.divide_no_nan(second, count) - mean**2, 0)
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


keras.saving.register_keras_serializable("horovod")(SyncBatchNormalization)
