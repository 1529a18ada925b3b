"""The training loop on Horovod's API, as Shoal provides it."""

import sys
from pathlib import Path
from typing import Any

import torch

import shoal.horovod.torch as hvd
from benchmarks.plan import NEVER
from benchmarks.programs.replica import Replica


def main(folder: Path) -> None:
    hvd.init()
    replica, size = Replica(folder, hvd.rank()), hvd.size()
    share = replica.plan.micro_batches // size
    optimizer: Any = hvd.DistributedOptimizer(
        replica.optimizer, replica.model.named_parameters(), backward_passes_per_step=share
    )
    batches = replica.batches()
    for number in range(NEVER):
        optimizer.zero_grad()
        for _ in range(share):
            torch.autograd.backward(replica.loss(replica.model, next(batches)) / share)
        optimizer.step()
        replica.finish_step(number, size)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
