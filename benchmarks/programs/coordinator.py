"""The real coordinator, on a backend that only prints which agents it wants."""

import asyncio
import sys
from pathlib import Path

from shoal.coordinator.server import Coordinator
from shoal.job.store import JobFolder, WorkerRecord


class PrintingBackend:
    listen_host = "127.0.0.1"

    def __init__(self) -> None:
        self._workers: dict[int, WorkerRecord] = {}

    def check_capacity(self, workers: int) -> None:
        pass

    def start(self, index: int, attempt: int) -> None:
        self._workers[attempt] = WorkerRecord(index, attempt)
        print(index, attempt, flush=True)

    def kill(self, index: int, attempt: int) -> None:
        self._workers.pop(attempt, None)

    def collect_ended(self) -> list[WorkerRecord]:
        return []

    def workers(self) -> tuple[WorkerRecord, ...]:
        return tuple(self._workers.values())

    def node(self, index: int) -> str:
        return "localhost"

    async def close(self) -> None:
        pass


async def main(folder: JobFolder) -> None:
    await Coordinator(folder, folder.read_record(), PrintingBackend(), None).run()


if __name__ == "__main__":
    asyncio.run(main(JobFolder(Path(sys.argv[1]))))
