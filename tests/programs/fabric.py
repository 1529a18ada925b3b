"""FabricModel, from a script whose classes are in __main__, as a notebook's are."""

import json
import os
import sys

import numpy as np
import torch
from rig import digest
from torch import nn
from torch.nn import functional as F

from shoal.notebook import Callback, FabricModel

BALLAST = torch.arange(int(os.environ.get("BALLAST_MIB", "0")) << 17)
"""It travels with `datasets`."""


class Net(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2)
        super().__init__(*layers)


def datasets():
    assert torch.equal(BALLAST, torch.arange(len(BALLAST)))
    points = torch.randn(192, 4)
    whole = torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())
    return torch.utils.data.random_split(whole, [128, 64])


class Halving(Callback):
    factor = 1.0
    saves = 0

    def on_epoch_end(self, epoch, save_model):
        if save_model:
            self.saves += 1
            print(f"save {self.saves}", flush=True)

    def on_epoch_begin(self, epoch):
        self.factor = self.factor * 0.9
        self.params["optimizer"].param_groups[0]["lr"] = 0.05 * self.factor


class Recorder:
    def __init__(self):
        self.calls = []

    def on_train_end(self):
        self.calls.append(["end"])

    def log_train_metrics(self, metrics, iteration, epoch, workers):
        self.calls.append(["train", iteration, epoch, workers, metrics])

    def log_test_metrics(self, metrics, iteration, epoch):
        self.calls.append(["test", iteration, epoch, metrics])


class OlderRecorder:
    def __init__(self):
        self.calls = []

    def log_train_metrics(self, loss, acc, completed_batch, worker=0):
        self.calls.append(["train", completed_batch, loss, acc])


def step_by_hand(model, data, eva, train_loader, fn_args):
    model.get_optimizer().zero_grad()
    output = model(data[0])
    loss = model.get_loss_function()(output, data[1])
    loss.backward()
    return eva(output, data[1]), loss


def test_by_hand(model, test_iter, fn_args):
    return sum(len(labels) for _, labels in test_iter)


def keras_parts():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    class Doubling(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(16, "relu", kernel_regularizer="l2")
    middle = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.1), Doubling()
    model = keras.Sequential(
        [
            keras.Input((2, 2, 1)),
            keras.layers.Flatten(),
            hidden,
            *middle,
            keras.layers.Dense(2, "softmax"),
        ]
    )
    return model, "sparse_categorical_crossentropy", keras.optimizers.Adam(0.03)


def flows():
    from keras.src.legacy.preprocessing.image import ImageDataGenerator

    images = ImageDataGenerator(preprocessing_function=lambda x: x + np.random.normal(0, 0.01))
    pairs = (torch.utils.data.default_collate(list(part)) for part in datasets())
    return [images.flow(x.view(-1, 2, 2, 1).numpy(), y.numpy(), batch_size=5) for x, y in pairs]


def main(style, settings):
    torch.manual_seed(0)
    model, logger = Net(), OlderRecorder() if style == "older" else Recorder()
    loss, optimizer = F.cross_entropy, torch.optim.Adam(model.parameters())
    options = {"driver_logger_callback": logger, "user_callback": [Halving()]}
    if style == "older":
        options |= {"driver_logger": options.pop("driver_logger_callback")}
        options |= {"fn_step_train": step_by_hand, "fn_test": test_by_hand}
    elif style == "keras":
        model, loss, optimizer = keras_parts()
        options = {"driver_logger_callback": logger, "metrics": ["accuracy"]}
    fabric = FabricModel(
        model,
        flows if style == "keras" else datasets,
        loss,
        optimizer,
        save_to_onnx=style == "onnx",
        **options,
    )
    fabric.train(3, 8, **{"num_dataloader_threads": 0, "liveness_timeout": "60s", **settings})
    weights = [w.value for w in model.weights] if style == "keras" else model
    result = {"hash": digest(weights), "calls": logger.calls, "job": fabric.job_id}
    print(json.dumps(result | {"zip": fabric.download("zips")}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
