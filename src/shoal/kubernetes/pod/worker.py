"""A worker's pod: asks the launcher what to run, and becomes its agent."""

import asyncio
import os
import shutil
import signal
import sys
from pathlib import Path

from shoal.backends.gpus import visible_gpus
from shoal.common.control.messages import AgentConfig, GetSpec
from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job import output, payload
from shoal.common.job.command import check_command
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder
from shoal.controlplane.agent.agent import Agent
from shoal.controlplane.agent.discovery import FolderDiscovery
from shoal.errors import ShoalError, UsageError
from shoal.kubernetes.fileserver.connection import LauncherConnection, call_at
from shoal.kubernetes.fileserver.protocol import BLOCK, PAYLOAD
from shoal.kubernetes.names import FILESERVER_PORT
from shoal.kubernetes.pod.environment import output_marker, unpack_files


def run(launcher: str, index: int, attempt: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # A first process would ignore it.
    unpack_files()
    connection = call_at(launcher, FILESERVER_PORT)
    try:
        spec: JobSpec | None = connection.call(GetSpec(attempt), JobSpec | None)
    except OSError as error:
        cure = "a NetworkPolicy must let a job's pods reach each other"
        raise ShoalError(f"cannot reach the launcher at {launcher} ({error}); {cure}") from error
    if spec is None:
        return
    os.environ.update({name: text for name, text in spec.env.items() if name != "SHOAL_HOME"})
    check_command(spec.command, spec.working_dir, os.environ)
    _check_output(spec)
    if (path := spec.env.get(payload.VARIABLE)) and not Path(path).exists():
        _fetch_payload(connection, Path(path))
    # A pod sees its own devices only. A replica that cannot use the one it is given says so.
    devices = visible_gpus()[: spec.gpus]
    config = AgentConfig(
        spec,
        str(JobFolder.named(spec.name).path),
        os.environ[TOKEN_VARIABLE],
        index,
        attempt,
        tuple(devices if len(devices) == spec.gpus else map(str, range(spec.gpus))),
        ((launcher, spec.port),),
    )
    if reason := asyncio.run(Agent(FolderDiscovery(config)).run()).reason:
        print(f"shoal: worker-{index} {reason}", file=sys.stderr)


def _fetch_payload(connection: LauncherConnection, path: Path) -> None:
    from shoal.kubernetes.fileserver.filesystem import LauncherFileSystem  # fsspec is slow.

    try:
        with LauncherFileSystem(caller=connection).open(PAYLOAD) as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy, BLOCK)
    except FileNotFoundError as error:
        raise UsageError(
            "the job's function or model was lost with a launcher pod that had no volume; "
            "submit it again, with --storage SIZE"
        ) from error
    except OSError as error:
        raise ShoalError(f"cannot fetch the job's function or model: {error}") from error


def _check_output(spec: JobSpec) -> None:
    """Checkpoints in a folder of one node, say, would be found by no later worker."""
    folder = spec.output_dir
    if folder and not (output.is_shared(folder, spec.lock_owner) or output_marker(folder).exists()):
        raise UsageError(
            f"--output-dir {folder} is not the same folder in this pod as in the launcher; put it "
            "on a --data volume that all nodes share, give a URL, or leave it out"
        )
