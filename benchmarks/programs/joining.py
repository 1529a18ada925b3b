"""A job that asks for one more worker at a given step, and records what that costs.

Its arguments are a folder, the kind of job and that step. With a step of 0, nobody joins.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import shoal

SIZES = {"batch_size": 8, "global_batch_size": 64}
CALM_STEPS = 60
SECONDS_PER_SAMPLE = 50e-6


class Stream:
    reads = 0

    def __init__(self, index: int, _count: int) -> None:
        self.index, self.position = index, 0

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            ready_at = time.perf_counter() + SECONDS_PER_SAMPLE
            while time.perf_counter() < ready_at:
                pass
            self.position, Stream.reads = self.position + 1, Stream.reads + 1
            yield torch.full((16,), (self.index + self.position) % 7.0)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Adapted(nn.Module):
    def __init__(self, width: int = 2048, rank: int = 16) -> None:
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(width, rank), nn.Linear(rank, width))

    def forward(self, inputs: Tensor) -> Tensor:
        result: Tensor = self.base(inputs) + self.adapter(inputs)
        return result


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main(folder: Path, kind: str, join_at: int) -> None:
    run = shoal.join(checkpoint_every=2 if kind == "lora" else None)
    model: nn.Module = nn.Linear(16, 1)
    if kind == "lora":
        model = nn.Sequential(nn.Linear(16, 2048), *(Adapted() for _ in range(4)))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable)
    run.track(model=model, optimizer=optimizer)
    facts = {"trainable": 3.0 * sum(parameter.nbytes for parameter in trainable)}
    asked_at = sent = 0.0
    steps = run.steps(shoal.Streams(Stream), max_steps=None if join_at else CALM_STEPS, **SIZES)
    for step in steps:
        for batch in step:
            step.backward(model(batch).square().mean())
        optimizer.step()
        if join_at and run.world_size > 1:
            facts |= {"seconds": time.monotonic() - asked_at, "sent": loopback_bytes() - sent}
            break
        if step.index + 1 == join_at:
            asked_at, sent = time.monotonic(), loopback_bytes()
            subprocess.Popen([sys.executable, "-m", "shoal", "scaleout", "--name", "bench"])
    facts["reads"] = Stream.reads
    (folder / f"{os.environ['SHOAL_WORKER']}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
