"""What a replica need not read, and what a newcomer need not be sent."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import processes
from benchmarks.jobs.shoal_job import NAME, shoal
from benchmarks.report import Row, at_most

EARLY_STEP = 40
SHARE_OF_FOUR = 60 * 64 / 4
"""Samples, over the steps of `programs/joining.py` when nobody joins."""


def streams(repeats: int) -> Iterator[Row]:
    """How much of shoal.Streams a replica reads, and a join early and late in them."""
    reads = [max(r["reads"] for r in _run("streams", 0, workers=4)) for _ in range(repeats)]
    label = "Samples that the busiest of 4 replicas reads of shoal.Streams"
    yield Row(label, "samples", reads, "its share", [SHARE_OF_FOUR] * repeats, at_most(1.2))
    early, late = [], []
    for _ in range(repeats):
        early.append(_run("streams", EARLY_STEP)[0]["seconds"])
        late.append(_run("streams", 10 * EARLY_STEP)[0]["seconds"])
    label = (
        f"From scale-out to the first step at the new size, {10 * EARLY_STEP} steps into streams"
    )
    yield Row(label, "s", late, f"{EARLY_STEP} steps into them", early, at_most(1.2))


def lora(repeats: int) -> Iterator[Row]:
    """The state transfer and the checkpoints of adapters on a frozen model."""
    leaders = [_run("lora", 2)[0] for _ in range(repeats)]
    trainable, sent, stored = (
        [facts[key] / 1e6 for facts in leaders] for key in ("trainable", "sent", "stored")
    )
    against = "the trainable weights with their Adam state", trainable, at_most(1.2)
    yield Row("Sent to a newcomer, adapters on 17M frozen parameters", "MB", sent, *against)
    yield Row("A later checkpoint of that job", "MB", stored, *against)


def _run(kind: str, join_at: int, workers: int = 1) -> list[dict[str, float]]:
    """Returns each worker's figures."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, program = Path(scratch), processes.program("joining", scratch, kind, join_at)
        shoal(folder / "home", "run", "--name", NAME, "--workers", str(workers), "--", *program)
        newest = json.loads(shoal(folder / "home", "checkpoints", NAME, "-o", "json"))[-1]
        found = (json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))
        return [facts | {"stored": newest["bytes"]} for facts in found]
