"""Workers as processes on this machine."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from shoal.backends import gpus
from shoal.backends.base import Backend, Ended, News
from shoal.control.messages import AGENT_VARIABLE
from shoal.job import processes
from shoal.job.command import check_command
from shoal.job.launch import module_command
from shoal.job.spec import JobSpec
from shoal.job.store import JobRecord
from shoal.job.term import WorkerRecord
from shoal.spawn import warm
from shoal.spawn.client import Template
from shoal.units import plural

TEMPLATE_VARIABLE = "SHOAL_TEMPLATE"
"""The address of a template that the submitter keeps running, for several jobs to share."""

_DEVICE_POLL = 0.05
_KILL_TIMEOUT = 30.0


class LocalBackend(Backend):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gpus = gpus.visible_gpus() if self._spec.gpus else []
        self._starting: dict[int, asyncio.Task[None]] = {}
        self._dying: list[psutil.Process] = []
        self._template: Template | None = None
        if warm.python_call(self._spec.command, os.environ, self._spec.working_dir):
            shared = os.environ.get(TEMPLATE_VARIABLE)
            self._template = Template(shared) if shared else Template.start(self._spec.command)

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        spec, env = record.spec, record.job_environment()
        check_command(spec.command, spec.working_dir, env)
        if spec.gpus:
            gpus.check_enough(gpus.visible_gpus(env), workers, spec.gpus)

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        idle = [] if spec.gpus or spec.habits.gpu_view == "host" else gpus.visible_gpus()
        hint = f"this job trains on the CPU; --gpus would use the {plural(len(idle), 'GPU')}"
        return super().notes(spec) + ([hint] if idle else [])

    def check_capacity(self, workers: int) -> None:
        gpus.check_enough(self._gpus, workers, self._spec.gpus)

    def start(self, index: int, attempt: int) -> None:
        node = socket.gethostname()
        self._workers[attempt] = WorkerRecord(index, attempt, node=node, seat=self._free_seat(node))
        self._starting[attempt] = asyncio.create_task(self._start(index, attempt))

    def kill(self, index: int, attempt: int) -> None:
        worker = self._workers.pop(attempt, None)
        if worker and worker.process:
            self._dying = [process for process in self._dying if process.is_running()]
            self._dying += processes.kill_trees([worker.process])

    def poll(self) -> list[News]:
        self._starting = {key: task for key, task in self._starting.items() if not task.done()}
        return [
            Ended(worker)
            for attempt, worker in self._workers.items()
            if attempt not in self._starting
            and not (worker.process and processes.find(worker.process))
        ]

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
        worker = self._workers[attempt] = replace(self._workers[attempt], devices=devices)
        config = msgspec.json.encode(self._config(worker)).decode()
        pid = await self._launch({**os.environ, AGENT_VARIABLE: config}, index)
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
