"""The log of finished steps that replicas write and the driver follows.

Times are `time.monotonic()`, which all processes of a Linux host share.
"""

import json
import os
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

FILE_NAME = "steps.jsonl"


class Step(NamedTuple):
    finished: float
    number: int
    world_size: int
    worker: int
    pid: int


class Writer:
    def __init__(self, folder: Path, worker: int) -> None:
        # One appending write per line keeps the replicas' lines whole.
        self._file = os.open(folder / FILE_NAME, os.O_WRONLY | os.O_APPEND)
        self._worker = worker

    def write(self, number: int, world_size: int) -> None:
        step = Step(time.monotonic(), number, world_size, self._worker, os.getpid())
        os.write(self._file, f"{json.dumps(step)}\n".encode())


class Reader:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._path.touch()
        self._offset = 0
        self._steps: list[Step] = []

    def read(self) -> list[Step]:
        """Every replica's steps so far."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    self._steps.append(Step(*json.loads(line)))
        return self._steps


def gaps_ms(steps: Sequence[Step]) -> list[float]:
    return [1000 * (later.finished - earlier.finished) for earlier, later in pairwise(steps)]


def ordinary_step_ms(steps: Sequence[Step]) -> float:
    return median(gaps_ms(steps))


def steps_per_second(steps: Sequence[Step]) -> float:
    return (len(steps) - 1) / (steps[-1].finished - steps[0].finished)
