"""The training loop on stock FSDP2, with hybrid sharding."""

import functools
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.plan import NEVER, Plan
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.programs.replica import Replica
from benchmarks.programs.with_ddp import join_group


def main(folder: Path, worker: int) -> None:
    plan, world_size = Plan.load(folder), int(os.environ["WORLD_SIZE"])
    join_group(worker, world_size, timedelta(seconds=TIMEOUT_SECONDS), None)
    shape = world_size // plan.shards, plan.shards
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    replica = Replica(folder, worker, functools.partial(fully_shard, mesh=mesh))
    model: Any = replica.model
    share, batches = plan.micro_batches // world_size, replica.batches()
    for number in range(NEVER):
        replica.optimizer.zero_grad()
        for remaining in reversed(range(share)):
            model.set_requires_all_reduce(not remaining)
            torch.autograd.backward(replica.loss(model, next(batches)) / share)
        replica.optimizer.step()
        replica.finish_step(number, world_size)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
