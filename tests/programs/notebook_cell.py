"""The cell that made the stored job `notebook`. Its arithmetic is the same on any CPU."""

import torch

from shoal.notebook import Callback, FabricModel


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def forward(self, inputs):
        return self.weight * inputs


class Halving(Callback):
    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, epoch, save_model=False):
        self.epochs.append(epoch)
        self.params["optimizer"].param_groups[0]["lr"] /= 2


def datasets():
    rows = [torch.tensor([(7 * i + j) % 11 / 8 for j in range(4)]) for i in range(12)]
    pairs = [(row, row.flip(0)) for row in rows]
    return pairs, pairs[:2]


def loss(output, target):
    return ((output - target) * (output - target)).sum()


model, halving = Scale(), Halving()
optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
fabric = FabricModel(model, datasets, loss, optimizer, [], user_callback=halving)
