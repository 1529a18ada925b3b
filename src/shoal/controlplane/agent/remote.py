"""python -m shoal.controlplane.agent.remote start|run|kill|fetch

The argument comes on standard input.


What a backend runs on another host. `start` returns once the agent has reached the coordinator,
and leaves it running, so that no connection has to stay open and outlive a coordinator. `run`
stays, for a launcher that ends what its command leaves behind. Both print ARRIVED on success.
"""

import asyncio
import contextlib
import os
import signal
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shoal.backends import gpus
from shoal.common.archive import add_file
from shoal.common.control.messages import (
    ARRIVED,
    AgentConfig,
    Dispatch,
    Heartbeat,
    Note,
    Shutdown,
    Welcome,
)
from shoal.common.job import payload, processes
from shoal.common.job.command import check_command
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process
from shoal.common.network import Address, explain, format_address
from shoal.controlplane.agent.agent import Agent
from shoal.controlplane.agent.discovery import FolderDiscovery
from shoal.errors import UsageError

_TIME_TO_SEND = 30
_TIME_TO_REACH = 8.0
_KILL_TIMEOUT = 10.0


class _AwaitedDiscovery(FolderDiscovery):
    """Tells the process that waits for it, by closing a pipe, that the agent has arrived."""

    def __init__(self, config: AgentConfig, pipe: int) -> None:
        super().__init__(config)
        self.pipe: int | None = pipe
        self._failures: dict[Address, str] = {}

    def look(self, absent_for: float) -> tuple[Address, ...] | Shutdown:
        if self.pipe is not None and absent_for > _TIME_TO_REACH and self._failures:
            tried = ", ".join(f"{format_address(at)} ({why})" for at, why in self._failures.items())
            return Shutdown(
                f"cannot reach the coordinator at {tried}; a firewall or NAT is probably in the "
                "way. Allow TCP to that host, or submit the job from one of the workers' hosts"
            )
        return super().look(absent_for)

    def on_failure(self, address: Address, error: OSError) -> None:
        self._failures[address] = explain(error)

    def on_message(self, message: Welcome | Heartbeat | Note | Shutdown) -> None:
        super().on_message(message)
        if isinstance(message, Welcome) and self.pipe is not None:
            os.write(self.pipe, ARRIVED)
            os.close(self.pipe)
            self.pipe = None


def start(dispatch: Dispatch) -> None:
    config = _prepare(dispatch)
    arrived, pipe = os.pipe()
    if os.fork():
        os.close(pipe)
        if (answer := os.read(arrived, 4096)) != ARRIVED:
            raise UsageError(f"its agent {answer.decode() or 'died as it started'}")
        sys.stdout.buffer.write(ARRIVED)
        return
    os.setsid()
    _serve(config, pipe, pipe)


def run(dispatch: Dispatch) -> None:
    config, complaints = _prepare(dispatch), os.dup(sys.stderr.fileno())
    _serve(config, os.dup(sys.stdout.fileno()), complaints)


def _prepare(dispatch: Dispatch) -> AgentConfig:
    os.environb.update(dispatch.environment)
    config = with_own_devices(dispatch.config)
    check_command(config.spec.command, config.spec.working_dir, os.environ)
    if dispatch.payload:
        os.environ[payload.VARIABLE] = str(FolderDiscovery(config).keep_payload(dispatch.payload))
    return config


def fetch(dispatch: Dispatch) -> None:
    """Prints this host's copy of the job's output, as a tar archive."""
    os.environb.update(dispatch.environment)
    config = dispatch.config
    folder = Path(config.spec.output_dir or FolderDiscovery(config).default_output)
    sys.stdout.buffer.write(ARRIVED)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for path in _files_to_fetch(folder):
            with contextlib.suppress(FileNotFoundError):
                add_file(archive, path, path.relative_to(folder))


def _files_to_fetch(folder: Path) -> Iterator[Path]:
    """What is hidden at the top is left out, and is not looked into."""
    for parent, inner, names in os.walk(folder, onerror=_raise_unless_gone):
        if Path(parent) == folder:
            inner[:] = (name for name in inner if not name.startswith("."))
            names = [name for name in names if not name.startswith(".")]
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _raise_unless_gone(error: OSError) -> None:
    """A running job prunes its old checkpoints."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _serve(config: AgentConfig, arrivals: int, complaints: int) -> None:
    _let_go_of_streams(JobFolder(Path(config.folder)).daemon_log)
    discovery = _AwaitedDiscovery(config, arrivals)
    shutdown = asyncio.run(Agent(discovery).run())
    if discovery.pipe is not None:
        os.write(complaints, shutdown.reason.encode())


def with_own_devices(config: AgentConfig) -> AgentConfig:
    if not config.devices:
        return config
    visible, needed = gpus.visible_gpus(), max(map(int, config.devices)) + 1
    if needed > len(visible):
        raise UsageError(f"it shows {len(visible)} GPUs, and its slots need {needed}")
    return replace(config, devices=tuple(visible[int(position)] for position in config.devices))


def _let_go_of_streams(log: Path) -> None:
    nothing = out = os.open(os.devnull, os.O_RDWR)
    with contextlib.suppress(OSError):
        out = os.open(log, os.O_WRONLY | os.O_APPEND)
    for target, source in enumerate((nothing, out, out)):
        os.dup2(source, target)


def main(verb: str) -> None:
    signal.alarm(_TIME_TO_SEND)  # The caller's host may die before it has.
    argument = sys.stdin.buffer.read()
    signal.alarm(0)
    try:
        if verb in ("start", "run"):
            (start if verb == "start" else run)(msgspec.msgpack.decode(argument, type=Dispatch))
        elif verb == "fetch":
            fetch(msgspec.msgpack.decode(argument, type=Dispatch))
        else:
            agent = msgspec.msgpack.decode(argument, type=Process)
            processes.wait_until_gone(processes.kill_trees([agent]), _KILL_TIMEOUT)
    except UsageError as error:
        sys.exit(f"shoal: {error}")
    except msgspec.DecodeError:
        sys.exit("shoal: it has another version of Shoal; install the same on every host")


if __name__ == "__main__":
    main(*sys.argv[1:])
