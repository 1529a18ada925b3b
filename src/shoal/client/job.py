"""A handle on a submitted job."""

import contextlib
import os
import time
from typing import Any

from shoal.control.connection import Connection, wait_at_most
from shoal.control.messages import Abort, GetStatus, Reply, Request, Scale, Suspend
from shoal.errors import ShoalError, UsageError
from shoal.job import log, processes
from shoal.job.status import Instance, JobStatus, State
from shoal.job.store import JobFolder, Process

_POLL = 0.05
_ANSWER_TIMEOUT = 2.0
_REACH_TIMEOUT = 30.0


class Job:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.name = folder.name

    @classmethod
    def find(cls, name: str) -> "Job":
        return cls(JobFolder.find(name))

    def stored_status(self) -> JobStatus:
        """At most a second old, and cheap."""
        status = self.folder.read_status()
        if not status.status.is_active or self._has_processes():
            return status
        status = self.folder.read_status()  # It may have ended in good order just now.
        if status.status.is_active:
            status.status, status.exit_code, status.world_size = State.FAILED, 1, 0
            status.message = f"all its processes died; `shoal resume {self.name}` continues it"
            status.ended_at = (self.folder.path / "status.json").stat().st_mtime
            status.samples_per_second = None
            status.instances = [
                Instance(old.name, old.role, State.FAILED, old.node, old.pid)
                for old in status.instances
            ]
        return status

    def status(self) -> JobStatus:
        stored = self.stored_status()
        if stored.status.is_active:
            with contextlib.suppress(OSError), contextlib.closing(self._dial()) as coordinator:
                coordinator.send(GetStatus())
                live: JobStatus = coordinator.receive(JobStatus)
                if live.status.is_active:
                    return live
        return stored

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns when the job has ended and nothing of it is running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (status := self.stored_status()).status.is_active:
            if deadline is not None and time.monotonic() > deadline:
                raise ShoalError(f"job {self.name} is still {status.status} after {timeout:g} s")
            time.sleep(_POLL)
        if (term := self.folder.read_term()) and (coordinator := processes.find(term.process)):
            processes.wait_until_gone([coordinator], _ANSWER_TIMEOUT)
        return status

    def log(self, instance: str | None = None) -> log.LogReader:
        """`instance` is a full name, or one without the job's, or a worker's index."""
        if instance is None:
            return log.LogReader(self.folder.log)
        short = instance.removeprefix(f"{self.name}-")
        short = f"worker-{short}" if short.isdigit() else short
        known = [found.name for found in self.status().instances]
        reader = log.LogReader(self.folder.log, short)
        is_known = short == log.LAUNCHER or f"{self.name}-{short}" in known
        if not is_known and not any(log.LogReader(self.folder.log, short).read()):
            raise UsageError(
                f"job {self.name} has no instance {instance!r}; it has {', '.join(known)}"
            )
        return reader

    def scale(self, count: int, *, relative: bool, timeout: float) -> None:
        self._ask(Scale(count, relative, timeout), "scaled", timeout + _REACH_TIMEOUT)

    def request_suspension(self) -> None:
        self._ask(Suspend(), "suspended", _REACH_TIMEOUT)

    def abort(self, reason: str) -> None:
        """End the job now, with no checkpoint, whatever state its coordinator is in."""
        with contextlib.suppress(OSError, ShoalError):
            with contextlib.closing(self._dial()) as coordinator:
                coordinator.send(Abort(reason))
                coordinator.receive(Reply)
            self.wait(_REACH_TIMEOUT)
        deadline = time.monotonic() + _REACH_TIMEOUT
        while self._has_processes():
            if time.monotonic() > deadline:
                raise ShoalError(
                    f"job {self.name} has processes that do not end, or on another host"
                )
            processes.wait_until_gone(processes.kill_trees(self._processes()), _REACH_TIMEOUT)
            time.sleep(_POLL)

    def delete(self) -> None:
        """Stop the job and forget it. An --output-dir of the user's own stays."""
        self.abort("it was deleted")
        lease = self.folder.take_lease()
        try:
            self.folder.remove()
        finally:
            if lease is not None:
                os.close(lease)

    def _processes(self) -> list[Process]:
        term = self.folder.read_term()
        return [term.process, *(w.process for w in term.workers if w.process)] if term else []

    def _has_processes(self) -> bool:
        # Agents that have lost their coordinator are about to start another.
        return self.folder.has_coordinator() or any(map(processes.find, self._processes()))

    def _dial(self) -> Connection:
        term = self.folder.read_term()
        if term is None or not self.folder.has_coordinator():
            raise ConnectionRefusedError("the job has no coordinator")
        token = self.folder.read_record().token
        return Connection.dial(term.address, token, wait_at_most(_ANSWER_TIMEOUT))

    def _ask(self, request: Request, verb: str, timeout: float) -> None:
        with contextlib.closing(self._reach(verb)) as coordinator:
            coordinator.wait = wait_at_most(timeout)
            try:
                coordinator.send(request)
                reply: Any = coordinator.receive(Reply)
            except OSError as error:
                raise ShoalError(
                    f"the coordinator of job {self.name} did not answer ({error}); "
                    f"`shoal get {self.name}` shows where the job stands"
                ) from error
        if reply.error:
            raise (UsageError if reply.usage else ShoalError)(reply.error)

    def _reach(self, verb: str) -> Connection:
        """Waits out a coordinator that is starting, or being replaced."""
        deadline = time.monotonic() + _REACH_TIMEOUT
        while (state := self.stored_status().status).is_active:
            try:
                return self._dial()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ShoalError(f"cannot reach job {self.name}: {error}") from error
                time.sleep(_POLL)
        raise UsageError(f"job {self.name} is {state}, and only a running job can be {verb}")


def all_statuses() -> list[JobStatus]:
    """Newest first. One unreadable job does not hide the others."""
    statuses = []
    for folder in JobFolder.all():
        try:
            statuses.append(Job(folder).stored_status())
        except (ShoalError, OSError) as error:
            if folder.exists():
                statuses.append(
                    JobStatus(name=folder.name, status=State.FAILED, message=str(error))
                )
    return sorted(statuses, key=lambda status: -status.created_at)
