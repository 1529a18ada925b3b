"""The work that every contender is given, passed to its replicas as a file in the job's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

Model = Literal[
    "mlp-1m", "mlp-10m", "mlp-100m", "cnn", "distilgpt2", "minilm", "transformer", "waiting"
]

# The driver ends each job, so no job reaches this step.
NEVER = 1_000_000


@dataclass(frozen=True)
class Waiting:
    """A model whose layers wait, for so many seconds each, where a GPU would compute."""

    layers: int
    width: int
    forward: float
    backward: float

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.layers * self.width**2


WAITING = Waiting(layers=16, width=512, forward=0.02, backward=0.04)


@dataclass(frozen=True)
class Turns:
    """After `warm_up` steps the job pauses, and it runs `steps` more for each of `count` turns."""

    warm_up: int
    steps: int
    count: int


@dataclass(frozen=True)
class Plan:
    model: Model
    batch_size: int
    micro_batches: int
    turns: Turns | None = None
    checkpoint_every: int = NEVER
    # Worker 1 takes this many times as long over each micro-batch.
    slowdown: int = 1
    # Tracked state that never changes and that a newcomer lacks, in copies of the model.
    constant_state: int = 0
    # Processes to a replica. A job's `workers` then counts processes.
    shards: int = 1
    # Seconds for which each micro-batch waits, where a GPU would compute.
    wait: float = 0
    verify_every: int | None = None

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.micro_batches

    def save(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path) -> "Plan":
        fields = json.loads((folder / "plan.json").read_text())
        turns = fields.pop("turns")
        return Plan(**fields, turns=Turns(**turns) if turns else None)
