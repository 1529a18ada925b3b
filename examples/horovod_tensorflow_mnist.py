"""The digits of mnist.py, on Horovod's API for TensorFlow.

mpirun -np 2 shoal exec python examples/horovod_tensorflow_mnist.py
"""

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from mnist import bundled_digits

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
train, test = ((images.numpy(), labels.numpy()) for images, labels in bundled_digits())
samples = tf.data.Dataset.from_tensor_slices(train).shard(hvd.size(), hvd.rank())
model = keras.Sequential(
    [keras.layers.Flatten(), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
)
optimizer = keras.optimizers.Adam(5e-3)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(images: tf.Tensor, labels: tf.Tensor, is_first: bool) -> None:
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(images))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    if is_first:  # Only now do all the variables exist.
        hvd.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)


for step, batch in enumerate(samples.shuffle(4000).repeat().batch(32).take(100)):
    train_step(*batch, step == 0)

if hvd.rank() == 0:
    accuracy = (model(test[0]).numpy().argmax(1) == test[1]).mean()
    print(f"accuracy {accuracy:.4f} on {hvd.size()} ranks")
