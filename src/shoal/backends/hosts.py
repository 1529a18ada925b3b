"""Workers in the slots of named hosts. How a command reaches a host is left to a subclass."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections import Counter, defaultdict
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal.backends.base import Ended, Recalled, Refill
from shoal.backends.pool.policy import Slot, SlotGroup
from shoal.backends.pooled import PooledBackend
from shoal.common.control.messages import ARRIVED, Dispatch
from shoal.common.job import hosts
from shoal.common.job.accelerators import MAKES
from shoal.common.job.launch import module_command
from shoal.common.job.spec import Host, JobSpec
from shoal.common.job.store import JobRecord
from shoal.common.job.term import WorkerRecord
from shoal.common.units import plural
from shoal.errors import ShoalError, UsageError

PYTHON_VARIABLE = "SHOAL_REMOTE_PYTHON"

_START_TIMEOUT = 120.0
_IMAGE_TIMEOUT = 1800.0  # A node may first have to fetch and unpack many gigabytes.
_KILL_TIMEOUT = 5.0
_CALLS_PER_HOST = 4  # By default sshd drops connections beyond ten that are being set up.
_OF_ONE_HOST = (
    *("HOME", "USER", "LOGNAME", "SHELL", "HOSTNAME", "DISPLAY", "TMPDIR", "KRB5CCNAME"),
    *("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "SHOAL_TEMPLATE"),
    *(make.variable for make in MAKES),
)


class HostsBackend(PooledBackend):
    verb = "start"
    """That of `shoal.controlplane.agent.remote` which starts an agent."""
    discovery_interval = 1.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hosts = self._spec.hosts
        self._has_found_hosts = not self._spec.discovery_script
        self._last_lost: dict[str, int] = {}
        """For each host, the last attempt that was lost on it."""
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CALLS_PER_HOST)
        )
        self._calls: set[asyncio.Task[None]] = set()
        self._news += [
            Ended(w, "never reported") for w in self.workers() if w.node and not w.process
        ]
        self._discovery = asyncio.create_task(self._keep_discovering())

    def command_for(self, host: str, command: Sequence[str]) -> list[str]:
        """Runs `command` on `host`, with this process's standard streams."""
        raise NotImplementedError

    def python(self, module: str, *arguments: str) -> list[str]:
        """What `command_for` is given to run one of Shoal's modules."""
        return remote_command(module, *arguments)

    def explain(self, status: int, said: bytes) -> str:
        """Why such a command failed."""
        return explain_failure(status, said)

    def launcher_environment(self) -> Mapping[str, str]:
        return os.environ

    def find_hosts(self) -> tuple[Host, ...]:
        """It may block, and raise ShoalError."""
        return (
            _discover(self._spec, dict(os.environ)) if self._spec.discovery_script else self._hosts
        )

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        spec = record.spec
        if spec.discovery_script:
            _discover(spec, record.job_environment())
        else:
            _check_room(spec, spec.hosts, spec.min_workers if spec.is_dynamic else workers)

    def capacity(self) -> int | None:
        share = super().capacity()
        return self._room_for_workers() if share is None else share

    def check_capacity(self, workers: int) -> None:
        super().check_capacity(workers)
        if workers > max(len(self._workers), self._spec.min_workers):
            _check_room(self._spec, self._hosts, workers)

    def on_hang_up(self, attempt: int) -> None:
        if worker := self._workers.pop(attempt, None):
            self._last_lost[worker.node] = attempt
            self._failed_groups.append(worker.slots)

    def kill(self, index: int, attempt: int) -> None:
        worker = self._workers.get(attempt)
        self.on_hang_up(attempt)
        if worker and worker.process:
            self._in_background(self._kill(worker))

    async def close(self) -> None:
        self._discovery.cancel()
        for worker in self.workers():
            self.kill(worker.index, worker.attempt)
        if self._calls:
            await asyncio.wait(self._calls, timeout=_KILL_TIMEOUT)
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _shares_its_room(self) -> bool:
        return self._spec.backend == "ssh"

    def _knows_its_room(self) -> bool:
        return self._has_found_hosts

    def _room(self) -> list[Slot]:
        """A slot's name is its position among the GPUs that the host shows."""
        hosts = sorted(self._hosts, key=lambda host: self._last_lost.get(host.name, 0))
        return [(_key(host.name), str(number)) for host in hosts for number in range(host.slots)]

    def _room_for_workers(self) -> int:
        return room_for_workers(self._hosts, self._spec)

    def _place(self, worker: WorkerRecord, group: SlotGroup) -> None:
        if node := next((h.name for h in self._hosts if _key(h.name) == group[0][0]), None):
            devices = tuple(sorted((name for _, name in group), key=int))[: self._spec.gpus]
            placed = replace(
                worker,
                node=node,
                devices=devices,
                local_index=self._free_local_index(node),
                slots=group,
            )
            self._workers[worker.attempt] = placed
            self._in_background(self._start(placed))

    async def _start(self, worker: WorkerRecord) -> None:
        env = {
            os.fsencode(name): os.fsencode(text)
            for name, text in os.environ.items()
            if name in self._spec.env or not (self._spec.container or is_of_one_host(name))
        }
        payload = self._folder.payload.read_bytes() if self._spec.has_payload else b""
        dispatch = Dispatch(self._config(worker), env, payload)
        timeout = _IMAGE_TIMEOUT if self._spec.container else _START_TIMEOUT
        if trouble := await self._call(worker.node, self.verb, dispatch, timeout):
            self._news.append(Ended(worker, f"could not start on {worker.node}: {trouble}"))

    async def _kill(self, worker: WorkerRecord) -> None:
        """An agent that is out of reach ends by itself, once it hears that it was replaced."""
        await self._call(worker.node, "kill", worker.process, _KILL_TIMEOUT)

    async def _call(self, host: str, verb: str, argument: object, timeout: float) -> str:
        """Returns what went wrong. The argument holds secrets, so it goes by standard input."""
        async with self._turns[host]:
            command = self.command_for(host, self.python("shoal.controlplane.agent.remote", verb))
            try:
                async with asyncio.timeout(timeout):
                    failure = await _converse(command, self.launcher_environment(), argument)
                    return self.explain(*failure) if failure else ""
            except OSError as error:
                return str(error) or f"no answer in {timeout:g} s"

    def _in_background(self, call: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(call)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    async def _keep_discovering(self) -> None:
        complaint = ""
        while True:
            try:
                found = await asyncio.to_thread(self.find_hosts)
            except ShoalError as error:
                if str(error) != complaint:
                    self._news.append(f"warning: keeping the known hosts, since {error}")
                complaint = str(error)
            else:
                complaint = ""
                if set(found) != set(self._hosts) or not self._has_found_hosts:
                    self._adopt(found)
            await asyncio.sleep(self.discovery_interval)

    def _adopt(self, found: tuple[Host, ...]) -> None:
        self._hosts, self._has_found_hosts = found, True
        room = Counter({host.name: room_for_workers([host], self._spec) for host in found})
        for worker in self.workers():
            room[worker.node] -= 1
            if worker.node and room[worker.node] < 0:
                self._news.append(Recalled(worker, f"was withdrawn with its slot on {worker.node}"))
        self._review()
        self._news.append(Refill())


def _key(host: str) -> str:
    """So that jobs which spell a host differently still share it."""
    name = host.rpartition("@")[2].lower()
    return socket.gethostname().lower() if name == "localhost" else name


async def _converse(
    command: list[str], env: Mapping[str, str], argument: object
) -> tuple[int, bytes] | None:
    """The command's status and complaints, unless it has reported an arrival."""
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr
    complaints = asyncio.create_task(process.stderr.read())
    try:
        process.stdin.write(msgspec.msgpack.encode(argument))
        process.stdin.close()
        async for line in process.stdout:  # A login script may print something first.
            if line.endswith(ARRIVED):
                return None
        said = await complaints
        return await process.wait(), said
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    finally:
        complaints.cancel()


def room_for_workers(listed: Sequence[Host], spec: JobSpec) -> int:
    return sum(host.slots // spec.procs_per_worker for host in listed)


def is_of_one_host(variable: str) -> bool:
    return variable in _OF_ONE_HOST or variable.startswith(("SSH_", "XDG_", "DBUS_", "SLURM"))


def remote_command(module: str, *arguments: str) -> list[str]:
    python, *rest = module_command(module, *arguments)
    return [os.environ.get(PYTHON_VARIABLE, python), *rest]


def explain_failure(status: int, said: bytes) -> str:
    lines = said.decode(errors="replace").strip().splitlines() or [""]
    last_line = next((line for line in lines if line.startswith("shoal: ")), lines[-1])[:600]
    if status == 127 or "No module named" in last_line:
        last_line += f"; install Shoal at the same path on every host, or set {PYTHON_VARIABLE}"
    return last_line.removeprefix("shoal: ") or f"status {status}"


def _discover(spec: JobSpec, env: dict[str, str]) -> tuple[Host, ...]:
    assert spec.discovery_script is not None
    slots = spec.conventions.slots_per_host or spec.procs_per_worker
    return hosts.discover(spec.discovery_script, slots, env, spec.working_dir)


def _check_room(spec: JobSpec, listed: Sequence[Host], workers: int) -> None:
    if workers > (room := room_for_workers(listed, spec)):
        raise UsageError(
            f"the hosts have room for {plural(room, 'worker')} of "
            f"{plural(spec.procs_per_worker, 'GPU' if spec.gpus else 'slot')}, not for {workers}"
        )
