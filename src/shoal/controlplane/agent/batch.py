"""python -m shoal.controlplane.agent.batch FOLDER INDEX:ATTEMPT...

An agent that Slurm's queue has started: one task of a job, each with its own pair of numbers.
"""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

from shoal.common.control.messages import RETIRE_SIGNAL, AgentConfig
from shoal.common.job import processes
from shoal.common.job.command import check_command
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process
from shoal.controlplane.agent.agent import Agent
from shoal.controlplane.agent.discovery import FolderDiscovery
from shoal.controlplane.agent.launch_style import LaunchStyle
from shoal.controlplane.agent.remote import with_own_devices
from shoal.errors import ShoalError

_TIME_TO_RETIRE = 60.0


def main(path: str, *identities: str) -> None:
    index, attempt = map(int, identities[int(os.environ["SLURM_PROCID"])].split(":"))
    record = JobFolder(Path(path)).read_record()
    spec = record.spec
    check_command(spec.command, spec.working_dir, os.environ)
    positions = tuple(map(str, range(spec.gpus)))
    discovery = FolderDiscovery(
        with_own_devices(AgentConfig(spec, path, record.token, index, attempt, positions))
    )
    shutdown = asyncio.run(Agent(discovery).run())
    for number in LaunchStyle.stop_signals:
        signal.signal(number, signal.SIG_IGN)
    retire(discovery.failover.own_coordinator())
    if shutdown.reason:
        print(f"shoal: worker-{index} {shutdown.reason}", file=sys.stderr)


def retire(own: Process | None) -> None:
    """A coordinator ends with this allocation, so it gets time to queue what comes after it."""
    if own and (coordinator := processes.find(own)):
        with contextlib.suppress(psutil.NoSuchProcess):
            coordinator.send_signal(RETIRE_SIGNAL)
        processes.wait_until_gone([coordinator], _TIME_TO_RETIRE)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ShoalError as error:
        sys.exit(f"shoal: {error}")
