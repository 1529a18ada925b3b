"""A handle on a submitted job."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shoal.control.connection import Connection, wait_at_most
from shoal.control.messages import Abort, GetStatus, Reply, Request, Scale, Suspend
from shoal.errors import EXIT_DEPARTED, ShoalError, UsageError
from shoal.job import log, processes
from shoal.job.lease import FolderLease
from shoal.job.status import JobStatus, State
from shoal.job.store import JobFolder, UnreadableError
from shoal.job.term import Process, Term

if TYPE_CHECKING:
    from shoal.backends.base import Backend

_POLL = 0.05
_ANSWER_TIMEOUT = 2.0
_REACH_TIMEOUT = 30.0
_GIVEN_UP_AFTER = 30.0
"""Without a renewal of the lease, for a job whose processes this host cannot see."""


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
        if not status.status.is_active:
            return status
        term, cause, is_cancelled = self.folder.read_term(), "all its processes died", False
        if term and self._is_queued(term):
            status.message = cause
            if self._backend().look_after(self.folder, term, status):
                return status
            cause, is_cancelled = status.message, status.status is State.SUSPENDED
        elif self._has_processes():
            return status
        status = self.folder.read_status()  # It may have ended in good order just now.
        if status.status.is_active:
            record = self.folder.read_record()
            message = f"{cause}; {record.spec.how_to_continue}"
            if record.is_mirror or (record.spec.rendezvous and record.spec.rendezvous.etcd):
                message = "its node on this host died; the job may have gone on elsewhere"
            ended_at = (self.folder.path / "status.json").stat().st_mtime
            if not is_cancelled:
                return _as_failed(status, message, ended_at)
            status.end(State.SUSPENDED, EXIT_DEPARTED, message, ended_at)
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
        term = self.folder.read_term()
        if term and term.hosts and term.holder and (coordinator := processes.find(term.holder)):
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

    def scale(self, count: int, *, relative: bool, timeout: float) -> bool:
        """Returns whether the size is in effect. It is only asked for if the timeout is 0, or the
        whole job is waiting in a queue."""
        if term := self._take_from_the_queue():
            size = count + (term.wanted if relative else 0)
            try:
                self.folder.read_record().spec.check_size(size)
                term = replace(term, wanted=size)
            finally:
                self.folder.write_term(replace(term, is_vacant=True))
            return False
        request = Scale(count, relative, timeout)
        self._ask(request, "scaled", timeout + _REACH_TIMEOUT)
        return timeout > 0

    def request_suspension(self) -> None:
        if term := self._take_from_the_queue():
            status, record = self.folder.read_status(), self.folder.read_record()
            status.end(State.SUSPENDED, EXIT_DEPARTED, record.spec.how_to_continue, time.time())
            self.folder.write_status(status)
            self.folder.write_term(replace(term, ended=True))
            self._backend().purge(record)
        else:
            self._ask(Suspend(), "suspended", _REACH_TIMEOUT)

    def abort(self, reason: str) -> None:
        """End the job now, with no checkpoint, whatever state its coordinator is in."""
        with contextlib.suppress(OSError, ShoalError):
            with contextlib.closing(self._dial()) as coordinator:
                coordinator.send(Abort(reason))
                coordinator.receive(Reply)
            self.wait(_REACH_TIMEOUT)
        if self._has_processes() or self._is_active_as_stored():
            self._end_by_force(reason)
        with contextlib.suppress(UnreadableError):
            self._backend().purge(self.folder.read_record())

    def delete(self) -> None:
        """Stop the job and forget it. An --output-dir of the user's own stays."""
        self.abort("it was deleted")
        self.folder.remove()

    def _backend(self) -> "type[Backend]":
        from shoal.backends.choice import backend_for  # Most commands do without.

        return backend_for(self.folder.read_record().spec)

    def _is_active_as_stored(self) -> bool:
        with contextlib.suppress(UnreadableError):
            return self.folder.read_status().status.is_active
        return False

    def _is_queued(self, term: Term) -> bool:
        """Whether only a scheduler can say if the job lives."""
        if term.is_vacant:
            return True
        is_scheduled = any(worker.allocation for worker in term.workers)
        return is_scheduled and self.folder.age_of_term(term.number) > 4 * self._liveness_timeout()

    def _take_from_the_queue(self) -> Term | None:
        """The next term, if the job is waiting with no coordinator."""
        term = self.folder.read_term()
        if term and self._is_queued(term) and self.stored_status().status.is_active:
            taken = replace(term, number=term.number + 1, hosts=(), is_vacant=False)
            return taken if FolderLease(self.folder).claim(taken) else None
        return None

    def _end_by_force(self, reason: str) -> None:
        """Take the lease, so that nobody else can, and end what runs here. Processes elsewhere
        end when they see that."""
        lease = FolderLease(self.folder)
        while (last := lease.read()) and not lease.claim(
            Term(last.number + 1, self.name, ended=True)
        ):
            pass
        numbers = range(last.number + 1 if last else 0)
        terms = filter(None, map(self.folder.read_term, numbers))
        doomed = processes.kill_trees(p for term in terms for p in _processes(term))
        if not processes.wait_until_gone(doomed, _REACH_TIMEOUT):
            raise ShoalError(f"job {self.name} has processes that do not end")
        if self._is_active_as_stored():
            self.folder.write_status(_as_failed(self.folder.read_status(), reason, time.time()))

    def _has_processes(self) -> bool:
        """Agents that have lost their coordinator are about to start another."""
        term = self.folder.read_term()
        if term is None or term.ended:
            return False
        known = _processes(term) + ([term.holder] if term.holder else [])
        if any(map(processes.find, known)):
            return True
        if known and all(map(processes.is_here, known)):
            return False
        try:
            return self.folder.age_of_term(term.number) < _GIVEN_UP_AFTER + self._liveness_timeout()
        except OSError:
            return False

    def _liveness_timeout(self) -> float:
        return self.folder.read_record().spec.liveness_timeout

    def _dial(self) -> Connection:
        term, token = self.folder.read_term(), self.folder.read_record().token
        failure: OSError = ConnectionRefusedError("the job has no coordinator")
        for address in term.addresses if term else ():
            try:
                return Connection.dial(address, token, wait_at_most(_ANSWER_TIMEOUT))
            except OSError as error:
                failure = error
        raise failure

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
        while (status := self.stored_status()).status.is_active:
            try:
                return self._dial()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ShoalError(
                        f"cannot reach job {self.name}: {status.message or error}"
                    ) from error
                time.sleep(_POLL)
        raise UsageError(
            f"job {self.name} is {status.status}, and only a running job can be {verb}"
        )


def _processes(term: Term) -> list[Process]:
    """The holder of a term without an address only starts a coordinator, and may be a user's."""
    coordinator = [term.holder] if term.hosts else []
    return [p for p in (*coordinator, *(worker.process for worker in term.workers)) if p]


def _as_failed(status: JobStatus, message: str, ended_at: float) -> JobStatus:
    status.end(State.FAILED, 1, message, ended_at)
    status.world_size = 0
    return status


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
