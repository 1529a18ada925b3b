"""All that the contenders' training loops share, so that they differ only in the exchange."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import gates, steplog
from benchmarks.plan import Plan
from benchmarks.programs import models

STEPS_PER_EPOCH = 100
SLOW_WORKER = 1
# Too low to learn the data by heart. Vanishing gradients are denormal numbers, which would make a
# step's cost depend on how far a contender has come.
LEARNING_RATE = 1e-6


class RepeatedSamples(Dataset[tuple[Tensor, Tensor]]):
    """Few samples in memory, repeated so that every epoch is made of whole steps."""

    def __init__(self, task: models.Task, length: int) -> None:
        self._task = task
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index %= models.SAMPLES
        return self._task.inputs[index], self._task.targets[index]


class Replica:
    def __init__(
        self, folder: Path, worker: int, shard: Callable[[nn.Module], object] | None = None
    ) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.plan = Plan.load(folder)
        self._folder = folder
        self._worker = worker
        self._log = steplog.Writer(folder, worker)
        self._task = models.build(self.plan.model)
        self.model = self._task.model
        if shard:
            blocks = [m for m in self.model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
            for module in (*blocks, self.model):
                shard(module)
        self.optimizer: torch.optim.Optimizer
        if self.plan.model == "waiting":  # Its hosts share the cores, and Adam would fill them.
            self.optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE, momentum=0.9)
        else:
            self.optimizer = torch.optim.Adam(self.model.parameters(), lr=LEARNING_RATE)
        self.dataset = RepeatedSamples(self._task, STEPS_PER_EPOCH * self.plan.global_batch_size)
        # Redoing the work on copies is the same handicap under every contender. A sleep would
        # have to be timed, and DDP's last backward includes its wait for the others.
        extra_passes = self.plan.slowdown - 1 if worker == SLOW_WORKER else 0
        self._ballast = [copy.deepcopy(self.model) for _ in range(extra_passes)]

    def loss(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """`model` is `self.model`, or a wrapper around it."""
        if self.plan.wait:
            time.sleep(self.plan.wait)
        for ballast in self._ballast:
            torch.autograd.backward(self._task.loss(ballast, *batch))
        return self._task.loss(model, *batch)

    def batches(self) -> Iterator[Sequence[Tensor]]:
        """Endless micro-batches for the peers, fetched and collated sample by sample as Shoal's."""
        order = torch.Generator().manual_seed(self._worker)
        loader = DataLoader(self.dataset, self.plan.batch_size, shuffle=True, generator=order)
        while True:
            yield from loader

    def finish_step(self, number: int, world_size: int) -> None:
        self._log.write(number, world_size)
        if self.plan.turns:
            gates.wait_if_due(self._folder, self.plan.turns, steps_done=number + 1)
