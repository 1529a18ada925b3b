"""The training loop on Shoal."""

import os
import sys
from pathlib import Path

import torch

import shoal
from benchmarks.plan import NEVER, Plan
from benchmarks.programs.replica import Replica


def main(folder: Path) -> None:
    plan = Plan.load(folder)
    run = shoal.join(
        seed=0, threads=1, checkpoint_every=plan.checkpoint_every, verify_every=plan.verify_every
    )
    worker = int(os.environ["SHOAL_WORKER"].rpartition("-")[2])
    replica = Replica(folder, worker, run.shard if plan.shards > 1 else None)
    run.track(model=replica.model, optimizer=replica.optimizer)
    if plan.constant_state:
        weights = list(replica.model.parameters()) * plan.constant_state
        run.track(constant={"values": [torch.full_like(weight, worker) for weight in weights]})
    for step in run.steps(
        replica.dataset,
        batch_size=plan.batch_size,
        global_batch_size=plan.global_batch_size,
        max_steps=NEVER,
    ):
        for batch in step:
            step.backward(replica.loss(replica.model, batch))
        replica.optimizer.step()
        replica.finish_step(step.index, run.world_size)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
