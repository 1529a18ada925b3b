"""Workers as processes on this machine."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from shoal.backends import gpus
from shoal.backends.base import Ended, News
from shoal.backends.pool.policy import Slot, SlotGroup
from shoal.backends.pooled import PooledBackend
from shoal.common.control.messages import AGENT_VARIABLE
from shoal.common.job import processes
from shoal.common.job.command import check_command
from shoal.common.job.launch import module_command
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import WorkerRecord
from shoal.common.spawn import warm
from shoal.common.spawn.client import Template
from shoal.common.units import plural
from shoal.errors import UsageError

TEMPLATE_VARIABLE = "SHOAL_TEMPLATE"
"""The address of a template that the submitter keeps running, for several jobs to share."""

_KILL_TIMEOUT = 30.0


def slots_here(env: Mapping[str, str], *, are_gpus: bool) -> list[Slot]:
    """CPU slots are the cores, unless their number is configured."""
    host = socket.gethostname().lower()
    if not are_gpus:
        count = read_settings().slots or len(os.sched_getaffinity(0))
        return [(host, f"cpu{number}") for number in range(count)]
    devices = gpus.visible_gpus(env)  # One that is named again is meant to be shared.
    return [(host, f"{d}/{n}" if (n := devices[:i].count(d)) else d) for i, d in enumerate(devices)]


def _is_bounded(spec: JobSpec) -> bool:
    """If not, it may have more workers than there are cores, since its user asked for them."""
    return bool(spec.gpus or spec.is_dynamic or (spec.is_pooled and read_settings().slots))


def _check_room(spec: JobSpec, slots: list[Slot], workers: int) -> None:
    if spec.gpus:
        gpus.check_enough([name for _, name in slots], workers, spec.gpus)
    elif (needed := workers * spec.procs_per_worker) > len(slots):
        raise UsageError(
            f"the job needs {plural(needed, 'slot')}, and this machine's pool has {len(slots)}; "
            "ask for fewer, or raise `slots` in config.yaml"
        )


class LocalBackend(PooledBackend):
    def __init__(self, folder: JobFolder, record: JobRecord, *rest: Any) -> None:
        self._is_bounded = _is_bounded(record.spec)
        super().__init__(folder, record, *rest)
        self._slots = slots_here(os.environ, are_gpus=bool(self._spec.gpus))
        self._starting: dict[int, asyncio.Task[None]] = {}
        self._dying: dict[psutil.Process, SlotGroup] = {}
        self._template: Template | None = None
        if warm.python_call(self._spec.command, os.environ, self._spec.working_dir):
            shared = os.environ.get(TEMPLATE_VARIABLE)
            self._template = Template(shared) if shared else Template.start(self._spec.command)

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        spec, env = record.spec, record.job_environment()
        check_command(spec.command, spec.working_dir, env)
        if _is_bounded(spec):
            slots = slots_here(env, are_gpus=bool(spec.gpus))
            _check_room(spec, slots, spec.min_workers if spec.is_dynamic else workers)

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        idle = [] if spec.gpus or spec.conventions.gpu_view == "host" else gpus.visible_gpus()
        hint = f"this job trains on the CPU; --gpus would use the {plural(len(idle), 'GPU')}"
        return super().notes(spec) + ([hint] if idle else [])

    @classmethod
    def has_gpus(cls, spec: JobSpec) -> bool:
        return bool(gpus.visible_gpus(os.environ | spec.env))

    def largest_size(self) -> int:
        return super().largest_size() if self._is_bounded else self._spec.max_workers

    def check_capacity(self, workers: int) -> None:
        super().check_capacity(workers)
        if self._is_bounded:
            _check_room(self._spec, self._slots, workers)

    def start(self, index: int, attempt: int) -> None:
        if self._is_bounded:
            super().start(index, attempt)
        else:
            self._place(WorkerRecord(index, attempt), ())

    def kill(self, index: int, attempt: int) -> None:
        worker = self._workers.pop(attempt, None)
        if worker and worker.process:
            self._dying |= dict.fromkeys(processes.kill_trees([worker.process]), worker.slots)

    def poll(self) -> list[News]:
        self._starting = {key: task for key, task in self._starting.items() if not task.done()}
        self._dying = {p: group for p, group in self._dying.items() if processes.is_alive(p)}
        return super().poll() + [
            Ended(worker, self._where_to_look())
            for attempt, worker in self._workers.items()
            if worker.node
            and attempt not in self._starting
            and not (worker.process and processes.find(worker.process))
        ]

    async def close(self) -> None:
        for worker in self.workers():
            self.kill(worker.index, worker.attempt)
        if self._template:
            self._template.stop()
        await asyncio.gather(*self._starting.values(), return_exceptions=True)
        processes.wait_until_gone(self._dying, _KILL_TIMEOUT)

    def _where_to_look(self) -> str:
        """An agent that dies before it has called can only say why in that file."""
        with contextlib.suppress(OSError):
            if self._folder.daemon_log.stat().st_size:
                return f"died: see {self._folder.daemon_log}"
        return ""

    def _shares_its_room(self) -> bool:
        return self._is_bounded

    def _room(self) -> list[Slot]:
        return self._slots

    def _groups_in_use(self) -> list[SlotGroup]:
        """A device is free only once the processes that had it are gone."""
        return list(dict.fromkeys(filter(None, [*super()._groups_in_use(), *self._dying.values()])))

    def _place(self, worker: WorkerRecord, group: SlotGroup) -> None:
        node, devices = socket.gethostname(), tuple(name.partition("/")[0] for _, name in group)
        self._workers[worker.attempt] = replace(
            worker,
            node=node,
            local_index=self._free_local_index(node),
            slots=group,
            devices=devices[: self._spec.gpus],
        )
        self._starting[worker.attempt] = asyncio.create_task(
            self._start(worker.index, worker.attempt)
        )

    async def _start(self, index: int, attempt: int) -> None:
        if (worker := self._workers.get(attempt)) is None:
            return
        config = msgspec.json.encode(self._config(worker)).decode()
        pid = await self._launch({**os.environ, AGENT_VARIABLE: config}, index)
        withdrawn = attempt not in self._workers
        self._workers[attempt] = replace(worker, process=processes.identify(pid))
        if withdrawn:
            self.kill(index, attempt)

    async def _launch(self, env: dict[str, str], index: int) -> int:
        command = tuple(module_command("shoal.controlplane.agent", self._spec.worker_name(index)))
        if self._template:
            with contextlib.suppress(OSError):  # Without its template a job is slower, no worse.
                return await self._template.clone(command, env, sys.stderr.fileno())
        return subprocess.Popen(command, env=env, start_new_session=True).pid
