"""The real coordinator, on a backend that only prints which agents it wants."""

import asyncio
import sys
from pathlib import Path

from shoal.backends.base import Backend
from shoal.common.job.store import JobFolder
from shoal.controlplane.coordinator.lease_holder import LeaseHolder
from shoal.controlplane.coordinator.server import Coordinator


class PrintingBackend(Backend):
    def start(self, index: int, attempt: int) -> None:
        print(index, attempt, flush=True)


async def main(folder: JobFolder) -> None:
    record, lease_holder = folder.read_record(), LeaseHolder.take(folder, 0)
    assert lease_holder is not None
    await Coordinator(folder, record, PrintingBackend(folder, record, (), ()), lease_holder).run()


if __name__ == "__main__":
    asyncio.run(main(JobFolder(Path(sys.argv[1]))))
