"""TensorFlow's and Keras's side of Horovod, on two ranks. The job is resized while Keras fits."""

import os
import signal

import horovod.keras as hvd_keras
import horovod.tensorflow as hvd
import keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow import functions, mpi_ops
from numpy.testing import assert_allclose

hvd.init()
rank = hvd.rank()
assert functions.allgather_object(mpi_ops.rank()) == list(range(mpi_ops.size()))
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


def check_a_grouped_gather(wrap):
    @wrap
    def gather(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            rows, ranks = hvd.grouped_allgather([own, tf.constant([rank])])
            loss = tf.reduce_sum(rows * [1.0, 2.0, 3.0])
        return ranks, tape.gradient(loss, own)

    results = [result.numpy().tolist() for result in gather(tf.ones(1 + rank))]
    assert results == [[0, 1], [[1], [2, 3]][rank]]


def check_batch_norm(wrap):
    def outcome(layer, inputs, weights):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = layer(inputs, training=True)
            loss = tf.reduce_sum(result * weights)
        return result, tape.gradient(loss, inputs)

    ours, theirs = hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()
    whole, mine = tf.constant(INPUTS[0]), slice(3, None) if rank else slice(3)
    expected = outcome(theirs, whole, INPUTS[1])
    ours.build(whole.shape)
    results = wrap(lambda: outcome(ours, whole[mine], INPUTS[1][mine]))()
    assert_allclose(results, [each[mine] for each in expected], atol=1e-5)
    assert_allclose(ours.get_weights(), theirs.get_weights(), atol=1e-5)


def check_a_deadlock(wrap):
    with pytest.raises((RuntimeError, tf.errors.OpError), match="'a0' has waited for rank 1 "):
        wrap(lambda: hvd.allreduce(1.0, name=f"a{rank}"))()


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


def check_local_layers():
    layers = [keras.layers.Dense(1, None, False, keras.initializers.Constant(rank)) for _ in "ab"]
    inputs, local = keras.Input((1,)), layers[1]
    model = keras.Model(inputs, layers[0](inputs) + local(inputs))
    own = np.full((1, 1), 2.0 + 4 * rank)
    with tf.GradientTape() as tape:
        loss = model(own)
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=local)
    assert [g.numpy().item() for g in tape.gradient(loss, model.weights)] == [4, 1 + 2 * rank]
    optimizer = hvd_keras.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=local)
    model.compile(optimizer, lambda _, outputs: outputs)
    fit(model, own, 1, hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0, "", local.weights))
    assert [weight.item() for weight in model.get_weights()] == [-4, -1 - rank]


def check_an_overflow_on_one_rank(wrap):
    """Both ranks skip that step, and then take one that is reduced exactly once."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(wrap(keras.optimizers.SGD(1.0)), lambda _, outputs: outputs)
    scale = model.optimizer.initial_scale
    model.train_on_batch(np.full((1, 1), 1000.0 if rank else 1.0), np.zeros(1))
    assert (model.get_weights()[0].item(), model.optimizer.dynamic_scale) == (0, scale / 2)
    model.train_on_batch(np.full((1, 1), 1.0 + rank), np.zeros(1))
    assert model.get_weights()[0].item() == -3


def check_loss_scaling():
    def summing(optimizer):
        return hvd_keras.DistributedOptimizer(optimizer, op=hvd.Sum)

    scaler = keras.optimizers.LossScaleOptimizer
    keras.mixed_precision.set_global_policy("mixed_float16")
    check_an_overflow_on_one_rank(summing)
    check_an_overflow_on_one_rank(lambda optimizer: summing(scaler(optimizer)))
    check_an_overflow_on_one_rank(lambda optimizer: summing(scaler(summing(optimizer))))
    keras.mixed_precision.set_global_policy("float32")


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
    check_a_grouped_gather(wrap)
    check_batch_norm(wrap)
    check_a_deadlock(wrap)
check_keras()
check_local_layers()
check_loss_scaling()
with pytest.raises(ValueError, match="TensorFlow 1"):
    hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
check_elastic_keras()
