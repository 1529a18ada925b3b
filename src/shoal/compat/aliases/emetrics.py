"""What the loggers of older FabricModel scripts record with. It writes emetrics.jsonl."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


class EMetrics:
    TEST_GROUP = "test"

    @classmethod
    @contextlib.contextmanager
    def open(cls, *_: object) -> Iterator["EMetrics"]:
        yield cls()

    def record(self, group: str, iteration: int, values: Mapping[str, float]) -> None:
        line = json.dumps({"group": group, "iteration": iteration, **values}, default=float)
        with Path(os.environ.get("RESULT_DIR", "."), "emetrics.jsonl").open("a") as file:
            file.write(f"{line}\n")
