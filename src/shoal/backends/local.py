"""Workers as processes on this machine."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import msgspec
import psutil
from msgspec.structs import replace

from shoal.backends import gpus
from shoal.control.messages import AGENT_VARIABLE, AgentConfig
from shoal.job import processes
from shoal.job.launch import module_command
from shoal.job.store import JobFolder, JobRecord, WorkerRecord
from shoal.spawn import warm
from shoal.spawn.client import Template

TEMPLATE_VARIABLE = "SHOAL_TEMPLATE"
"""The address of a template that the submitter keeps running, for several jobs to share."""

_DEVICE_POLL = 0.05
_KILL_TIMEOUT = 30.0


class LocalBackend:
    listen_host = "127.0.0.1"

    def __init__(
        self, folder: JobFolder, record: JobRecord, inherited: tuple[WorkerRecord, ...]
    ) -> None:
        self._folder = folder
        self._record = record
        self._spec = record.spec
        self._gpus = gpus.visible_gpus() if self._spec.gpus else []
        self._workers = {worker.attempt: worker for worker in inherited}
        self._starting: dict[int, asyncio.Task[None]] = {}
        self._dying: list[psutil.Process] = []
        self._template: Template | None = None
        if warm.python_call(self._spec.command, os.environ, self._spec.working_dir):
            shared = os.environ.get(TEMPLATE_VARIABLE)
            self._template = Template(shared) if shared else Template.start(self._spec.command)

    def check_capacity(self, workers: int) -> None:
        gpus.check_enough(self._gpus, workers, self._spec.gpus)

    def start(self, index: int, attempt: int) -> None:
        self._workers[attempt] = WorkerRecord(index, attempt)
        self._starting[attempt] = asyncio.create_task(self._start(index, attempt))

    def kill(self, index: int, attempt: int) -> None:
        worker = self._workers.pop(attempt, None)
        if worker and worker.process:
            self._dying = [process for process in self._dying if process.is_running()]
            self._dying += processes.kill_trees([worker.process])

    def collect_ended(self) -> list[WorkerRecord]:
        self._starting = {key: task for key, task in self._starting.items() if not task.done()}
        return [
            worker
            for attempt, worker in self._workers.items()
            if attempt not in self._starting
            and not (worker.process and processes.find(worker.process))
        ]

    def workers(self) -> tuple[WorkerRecord, ...]:
        return tuple(self._workers.values())

    def node(self, index: int) -> str:
        return socket.gethostname()

    async def close(self) -> None:
        for worker in self.workers():
            self.kill(worker.index, worker.attempt)
        if self._template:
            self._template.stop()
        await asyncio.gather(*self._starting.values(), return_exceptions=True)
        processes.wait_until_gone(self._dying, _KILL_TIMEOUT)

    async def _start(self, index: int, attempt: int) -> None:
        # A worker that is leaving keeps its devices until it is gone.
        while attempt in self._workers and len(self._free_gpus()) < self._spec.gpus:
            await asyncio.sleep(_DEVICE_POLL)
        if attempt not in self._workers:
            return
        devices = tuple(self._free_gpus()[: self._spec.gpus])
        worker = self._workers[attempt] = WorkerRecord(index, attempt, devices=devices)
        config = AgentConfig(
            self._spec, str(self._folder.path), self._record.token, index, attempt, devices
        )
        pid = await self._launch(
            {**os.environ, AGENT_VARIABLE: msgspec.json.encode(config).decode()}, index
        )
        withdrawn = attempt not in self._workers
        self._workers[attempt] = replace(worker, process=processes.identify(pid))
        if withdrawn:
            self.kill(index, attempt)

    async def _launch(self, env: dict[str, str], index: int) -> int:
        command = tuple(module_command("shoal.agent", self._spec.worker_name(index)))
        if self._template:
            with contextlib.suppress(OSError):  # Without its template a job is slower, no worse.
                return await self._template.clone(command, env, sys.stderr.fileno())
        return subprocess.Popen(command, env=env, start_new_session=True).pid

    def _free_gpus(self) -> list[str]:
        free = list(self._gpus)
        for worker in self._workers.values():
            for device in worker.devices:
                free.remove(device)
        return free
