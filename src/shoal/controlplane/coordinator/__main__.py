"""python -m shoal.controlplane.coordinator FOLDER TERM [LISTENER]

Takes the term after TERM, and then says so on standard output and closes it.
"""

import asyncio
import os
import resource
import socket
import sys
from pathlib import Path

from shoal.backends.choice import backend_for
from shoal.common import debug
from shoal.common.job.launch import report_ready
from shoal.common.job.store import JobFolder
from shoal.controlplane.coordinator import standby
from shoal.controlplane.coordinator.lease_holder import LeaseHolder
from shoal.controlplane.coordinator.server import Coordinator


async def coordinate(folder: JobFolder, lease_holder: LeaseHolder) -> None:
    record = folder.read_record()
    backend = backend_for(record.spec)(
        folder, record, lease_holder.term.addresses, lease_holder.term.workers
    )
    await Coordinator(folder, record, backend, lease_holder).run()
    os._exit(0)  # Whoever waits for the job waits for this process, so it does not linger.


def main(path: str, previous: str, listener: str | None = None) -> None:
    if os.fork():  # Out of the starter's process tree, which may be killed whole.
        return
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # One connection per worker.
    folder = JobFolder(Path(path))
    given = socket.socket(fileno=int(listener)) if listener else None
    if (lease_holder := LeaseHolder.take(folder, int(previous), given)) is None:
        return
    report_ready()
    debug.log_if_debugging()
    standby.start_if_needed(folder)
    asyncio.run(coordinate(folder, lease_holder))


main(*sys.argv[1:])
os._exit(0)
