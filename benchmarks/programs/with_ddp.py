"""The training loop on DistributedDataParallel, started directly or by torchrun."""

import argparse
import os
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.plan import NEVER
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.programs import store
from benchmarks.programs.replica import Replica


def join_group(rank: int, world_size: int, timeout: timedelta, file: Path | None) -> None:
    if file:
        distributed.init_process_group("gloo", file.as_uri(), timeout, world_size, rank)
        return
    port = int(os.environ["MASTER_PORT"])
    rendezvous = store.host(port) if rank == 0 else store.connect(port)
    distributed.init_process_group(
        "gloo", store=rendezvous, rank=rank, world_size=world_size, timeout=timeout
    )


def save(replica: Replica, checkpoint: Path, steps_done: int) -> None:
    partial = checkpoint.with_suffix(".partial")
    torch.save((replica.model.state_dict(), replica.optimizer.state_dict(), steps_done), partial)
    partial.replace(checkpoint)


def resume(replica: Replica, checkpoint: Path) -> int:
    if not checkpoint.exists():
        return 0
    model, optimizer, steps_done = torch.load(checkpoint)
    replica.model.load_state_dict(model)
    replica.optimizer.load_state_dict(optimizer)
    return int(steps_done)


def main(
    folder: Path,
    worker: int,
    no_exchange: bool,
    timeout: float,
    file_store: bool,
    bucket_mb: int | None,
) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    replica = Replica(folder, worker)
    checkpoint = folder / "checkpoint.pt"
    first_step = resume(replica, checkpoint)
    model: nn.Module = replica.model
    ddp = None
    if not no_exchange:
        join_group(
            rank, world_size, timedelta(seconds=timeout), folder / "store" if file_store else None
        )
        model = ddp = DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb
        )

    share = len(range(rank, replica.plan.micro_batches, world_size))
    scale = world_size / replica.plan.micro_batches
    batches = replica.batches()
    for number in range(first_step, NEVER):
        replica.optimizer.zero_grad()
        for remaining in reversed(range(share)):
            with ddp.no_sync() if ddp is not None and remaining else nullcontext():
                torch.autograd.backward(replica.loss(model, next(batches)) * scale)
        replica.optimizer.step()
        replica.finish_step(number, world_size)
        if rank == 0 and (number + 1) % replica.plan.checkpoint_every == 0:
            save(replica, checkpoint, number + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("worker", type=int)
    parser.add_argument("--no-exchange", action="store_true")
    parser.add_argument("--timeout", type=float, default=TIMEOUT_SECONDS)
    parser.add_argument("--file-store", action="store_true")
    parser.add_argument("--bucket-mb", type=int)
    main(**vars(parser.parse_args()))
