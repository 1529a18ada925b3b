"""python -m shoal.coordinator FOLDER founder|successor, with the job's lease inherited."""

import asyncio
import os
import resource
import sys
from pathlib import Path

from shoal.backends.local import LocalBackend
from shoal.coordinator.server import Coordinator
from shoal.job.store import JobFolder


async def main(path: str, role: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # One connection per worker.
    folder = JobFolder(Path(path))
    record = folder.read_record()
    predecessor = folder.read_term() if role == "successor" else None
    backend = LocalBackend(folder, record, predecessor.workers if predecessor else ())
    await Coordinator(folder, record, backend, predecessor).run()
    os._exit(0)  # Whoever waits for the job waits for this process, so it does not linger.


if sys.argv[2] == "successor" and os.fork():
    os._exit(0)  # Out of the starting agent's process tree, which may be killed whole.
asyncio.run(main(*sys.argv[1:]))
