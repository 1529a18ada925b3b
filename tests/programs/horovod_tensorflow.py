"""TensorFlow's and Keras's side of Horovod, on two ranks. The job is resized while Keras fits."""

import os
import signal

import horovod.keras as hvd_keras
import horovod.tensorflow as hvd
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

hvd.init()
rank = hvd.rank()
INPUTS = np.random.default_rng(0).normal(size=(2, 8, 3)).astype("float32")


def check_collectives(wrap):
    for dtype in (tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64):
        own = tf.cast(tf.range(4) + 10 * rank, dtype)
        for collective, expected in (
            (hvd.allreduce, [5, 6, 7, 8]),
            (lambda t: hvd.allreduce(t[0], op=hvd.Max), 10),
            (lambda t: hvd.allgather(t[: 1 + rank]), [0, 10, 11]),
            (lambda t: hvd.broadcast(t, 1), [10, 11, 12, 13]),
            (hvd.alltoall, [[0, 1, 10, 11], [2, 3, 12, 13]][rank]),
            (lambda t: hvd.reducescatter(t, op=hvd.Sum), [[10, 12], [14, 16]][rank]),
        ):
            result = wrap(collective)(own)
            assert (result.dtype, tf.cast(result, tf.int32).numpy().tolist()) == (dtype, expected)


def check_the_tape(wrap):
    weights, table = tf.Variable(tf.ones(3) + rank), tf.Variable(tf.ones(2))
    unused = tf.Variable(0.0)

    @wrap
    def gradients():
        hvd.broadcast_variables([weights], root_rank=0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(INPUTS[rank] * weights**2) + tf.gather(table, [rank])
            loss += tf.reduce_sum(hvd.allgather(weights))
        return hvd.DistributedGradientTape(tape).gradient(loss, [weights, table, unused])

    dense, sparse, absent = gradients()
    assert_allclose(dense, INPUTS.sum((0, 1)) + 1, rtol=1e-5)
    assert (tf.convert_to_tensor(sparse).numpy().tolist(), absent) == ([0.5, 0.5], None)


def new_model(seed, wrap=hvd_keras.DistributedOptimizer):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(wrap(keras.optimizers.Adam(0.1)), "mse")
    return model


def fit(model, inputs, epochs, *callbacks):
    options = {"batch_size": len(inputs), "verbose": 0, "shuffle": False}
    return model.fit(inputs, inputs.sum(1), epochs=epochs, callbacks=callbacks, **options).history


def check_keras():
    model, twin = new_model(rank), new_model(0, lambda optimizer: optimizer)
    callbacks = hvd_keras.callbacks
    history = fit(
        model,
        INPUTS[rank],
        3,
        callbacks.BroadcastGlobalVariablesCallback(0),
        callbacks.MetricAverageCallback(),
        callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
    )
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: [0.075, 0.1, 0.1][epoch])
    assert_allclose(history["loss"], fit(twin, INPUTS.reshape(-1, 3), 3, rates)["loss"], rtol=1e-4)
    model.save(f"model-{rank}.keras")
    assert type(keras.models.load_model(f"model-{rank}.keras").optimizer) is keras.optimizers.Adam
    assert hvd_keras.load_model(f"model-{rank}.keras").optimizer.iterations == 3


def check_elastic_keras():
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if hvd.rank() == 1 and state.epoch == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    model, twin = new_model(rank), new_model(0, lambda optimizer: optimizer)
    state, elastic = hvd_keras.elastic.KerasState(model, epoch=0, batch=0), hvd_keras.elastic
    kinds = elastic.UpdateBatchStateCallback, elastic.UpdateEpochStateCallback
    callbacks = [Crash(), *(kind(state) for kind in kinds), elastic.CommitStateCallback(state, 9)]
    elastic.run(lambda state: fit(model, INPUTS[0], 5 - state.epoch, *callbacks))(state)
    fit(twin, INPUTS[0], 5)
    assert_allclose(model.get_weights()[0], twin.get_weights()[0], rtol=1e-5)
    assert (hvd.size(), state.epoch) == (1, 5)


for wrap in (lambda function: function, lambda function: tf.function(function, autograph=False)):
    check_collectives(wrap)
    check_the_tape(wrap)
check_keras()
with pytest.raises(ValueError, match="TensorFlow 1"):
    hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
check_elastic_keras()
