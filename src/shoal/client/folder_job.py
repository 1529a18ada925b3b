"""A job whose folder this host sees."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from shoal.client import orphans
from shoal.client.handle import Handle
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import (
    Abort,
    GetStacks,
    GetStatus,
    Reply,
    Request,
    Scale,
    Suspend,
)
from shoal.common.job import log, network_fs, output, processes
from shoal.common.job.history import HISTORY_FILE, History, read_history
from shoal.common.job.lines import Follower
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.metrics import writer
from shoal.errors import ShoalError

_ANSWER_TIMEOUT = 2.0
_REACH_TIMEOUT = 30.0


class FolderJob(Handle):
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.name = folder.name
        self.poll_interval = 1.0 if network_fs.holds(folder.path.parent) else 0.05

    @classmethod
    def find(cls, name: str) -> "FolderJob":
        return cls(JobFolder.find(name))

    def stored_status(self) -> JobStatus:
        return orphans.true_status(self.folder)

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
        status = super().wait(timeout)
        term = self.folder.read_term()
        if term and term.hosts and term.holder and (coordinator := processes.find(term.holder)):
            processes.wait_until_gone([coordinator], _ANSWER_TIMEOUT)
        return status

    def scale(self, count: int, *, relative: bool, timeout: float) -> bool:
        if term := orphans.take_from_the_queue(self.folder):
            size = count + (term.wanted if relative else 0)
            try:
                self.folder.read_record().spec.check_size(size)
                term = replace(term, wanted=size, kept=term.kept and term.kept.changed_to(size))
            finally:
                self.folder.write_term(replace(term, is_vacant=True))
            return False
        request = Scale(count, relative, timeout)
        self._ask(request, "scaled", timeout + _REACH_TIMEOUT)
        return timeout > 0

    def request_suspension(self) -> None:
        term = self.folder.read_term()
        if term and term.launcher and term.ended and (launcher := processes.find(term.launcher)):
            launcher.terminate()
        elif orphans.take_from_the_queue(self.folder):
            message = self.folder.read_record().spec.how_to_continue
            orphans.end_by_force(self.folder, State.SUSPENDED, message)
        else:
            self._ask(Suspend(), "suspended", _REACH_TIMEOUT)

    def resume(self, workers: int | None = None, go_back: Callable[[], None] | None = None) -> None:
        from shoal.client import submission  # It imports every backend.

        self._require_resumable(even_if_done=go_back is not None)
        submission.resume(self, workers, go_back)

    def reshard(self, procs: int | None, shards: int | None) -> None:
        from shoal.client import submission

        self._require_resumable(even_if_done=True)
        submission.reshard(self, procs, shards)

    def record(self) -> tuple[JobRecord, bytes]:
        record = self.folder.read_record()
        return record, self.folder.payload.read_bytes() if record.spec.has_payload else b""

    def stacks(self) -> str:
        return self._ask(GetStacks(), "inspected", _REACH_TIMEOUT).text

    def abort(self, reason: str) -> None:
        """It works whatever state the coordinator is in."""
        if (term := self.folder.read_term()) and term.launcher:
            processes.wait_until_gone(processes.kill_trees([term.launcher]), _ANSWER_TIMEOUT)
        with contextlib.suppress(OSError, ShoalError):
            self.tell(Abort(reason))
            self.wait(_REACH_TIMEOUT)
        orphans.end_by_force(self.folder, State.FAILED, reason)

    def tell(self, request: Abort | Suspend) -> None:
        """Raises OSError if the job has no coordinator."""
        with contextlib.closing(self._dial()) as coordinator:
            coordinator.send(request)
            coordinator.receive(Reply)

    def delete(self) -> None:
        self.abort("it was deleted")
        self.folder.remove()

    def open_output(self) -> tuple[Any, str]:
        status = self.stored_status()
        orphans.backend_of(self.folder).fetch_output(self.folder, status)
        return output.open_filesystem(status.output_dir)

    def metrics(self) -> Follower:
        path = self.folder.local_side_of(self.stored_status().output_dir) / writer.FILE
        return Follower(lambda: path.open("rb"))

    def history(self) -> History:
        return read_history(Follower(lambda: (self.folder.path / HISTORY_FILE).open("rb")))

    def _lines(self, instance: str | None) -> log.LogReader:
        return log.LogReader.of(self.folder.log, instance)

    def _dial(self) -> Connection:
        term, token = self.folder.read_term(), self.folder.read_record().token
        failure: OSError = ConnectionRefusedError("the job has no coordinator")
        for address in term.addresses if term and not term.ended else ():
            try:
                return Connection.dial(address, token, wait_at_most(_ANSWER_TIMEOUT))
            except OSError as error:
                failure = error
        raise failure

    def _ask(self, request: Request, verb: str, timeout: float) -> Reply:
        coordinator = self._reach(verb)
        coordinator.notice_a_dead_host()
        return self._put_to(coordinator, request, timeout)

    def _reach(self, verb: str) -> Connection:
        """Waits out a coordinator that is starting, or being replaced."""
        deadline = time.monotonic() + _REACH_TIMEOUT
        while True:
            status = self._require_running(verb)
            try:
                return self._dial()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ShoalError(
                        f"cannot reach job {self.name}: {status.message or error}"
                    ) from error
                time.sleep(self.poll_interval)
