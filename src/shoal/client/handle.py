"""What can be done to a submitted job, wherever it is kept."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import Reply
from shoal.common.job import log
from shoal.common.job.history import History
from shoal.common.job.lines import Follower
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobRecord
from shoal.errors import ShoalError, UsageError


class Lines(Protocol):
    def keep_last(self, count: int) -> None: ...

    def read(self) -> Iterator[log.Line]:
        """Those that have come since the last call."""

    def search(
        self,
        text: str,
        limit: int,
        before: log.Cursor | None = None,
        after: log.Cursor | None = None,
    ) -> log.Found: ...

    def skip(self, cursor: log.Cursor, count: int) -> log.Cursor: ...


class Handle(ABC):
    name: str
    poll_interval: float
    """How often it is reasonable to ask for news."""
    patience = 30.0
    """How long a cluster or a launcher may be out of reach before a call fails."""

    def outlast_outages(self) -> None:
        """For one who follows the job to its end, which they do not disturb."""
        self.patience = math.inf

    @abstractmethod
    def stored_status(self) -> JobStatus:
        """At most a few seconds old, and cheap."""

    def status(self) -> JobStatus:
        return self.stored_status()

    def wait(self, timeout: float | None = None) -> JobStatus:
        return self._poll(timeout, unless=lambda _: False)

    def _poll(self, timeout: float | None, unless: Callable[[JobStatus], bool]) -> JobStatus:
        if timeout is None:
            self.outlast_outages()
        deadline = None if timeout is None else time.monotonic() + timeout
        while (status := self.stored_status()).status.is_active and not unless(status):
            if deadline is not None and time.monotonic() > deadline:
                raise ShoalError(f"job {self.name} is still {status.status} after {timeout:g} s")
            time.sleep(self.poll_interval)
        return status

    def suspend(self, timeout: float | None = None) -> JobStatus:
        """Raises if the job has to train on, because its checkpoint cannot be written."""
        refused = self.status().refused_suspensions
        self.request_suspension()
        status = self._poll(timeout, unless=lambda status: status.refused_suspensions > refused)
        if status.status.is_active:
            self._withdraw_suspension()
            raise ShoalError(
                f"job {self.name} was not suspended, and trains on: "
                f"{status.checkpoint_trouble or 'a checkpoint failed'}. Mend that, and try again"
            )
        return self.wait()

    def _withdraw_suspension(self) -> None:  # noqa: B027
        """Where the request is a standing one."""

    def log(self, instance: str | None = None) -> Lines:
        """`instance` is a full name, or one without the job's, or a worker's index."""
        if instance is None:
            return self._lines(None)
        short = instance.removeprefix(f"{self.name}-")
        short = f"worker-{short}" if short.isdigit() else short
        known = [found.name for found in self.status().instances]
        is_known = short == log.LAUNCHER or f"{self.name}-{short}" in known
        if not is_known and not any(self._lines(short).read()):
            raise UsageError(
                f"job {self.name} has no instance {instance!r}; it has {', '.join(known)}"
            )
        return self._lines(short)

    @abstractmethod
    def scale(self, count: int, *, relative: bool, timeout: float) -> bool:
        """Returns whether the size is in effect. It is only asked for if the timeout is 0, or the
        whole job is waiting in a queue."""

    @abstractmethod
    def request_suspension(self) -> None: ...

    @abstractmethod
    def resume(self, workers: int | None = None, go_back: Callable[[], None] | None = None) -> None:
        """Start an ended job again; it continues from its newest checkpoint. `go_back` is called
        once all else has been checked, to make an earlier checkpoint the newest."""

    def reshard(self, procs: int | None, shards: int | None) -> None:
        """Give an ended job other processes per worker, and per replica, for when it resumes."""
        raise UsageError(
            f"the pods of job {self.name} keep their --procs and --shards; submit a new job with "
            "its --output-dir, which continues it"
        )

    def record(self) -> tuple[JobRecord, bytes]:
        """What it takes to run the job's script on this machine, with its payload."""
        raise UsageError(f"job {self.name} has no script that Shoal could run here")

    def stacks(self) -> str:
        """Where each replica's Python stands."""
        raise UsageError(f"nothing of Shoal runs in the pods of job {self.name}")

    @abstractmethod
    def abort(self, reason: str) -> None:
        """End the job now, with no checkpoint."""

    @abstractmethod
    def delete(self) -> None:
        """Stop the job and forget it. An --output-dir of the user's own stays."""

    @abstractmethod
    def open_output(self) -> tuple[Any, str]:
        """The fsspec file system that holds its output, and the folder's path in it."""

    @abstractmethod
    def metrics(self) -> Follower:
        """Of the lines in its metrics.jsonl."""

    def history(self) -> History:
        return History([], self.stored_status().events)

    @abstractmethod
    def _lines(self, instance: str | None) -> Lines: ...

    def _put_to(self, launcher: Connection, request: object, timeout: float) -> Reply:
        with contextlib.closing(launcher):
            launcher.wait = wait_at_most(timeout)
            try:
                launcher.send(request)
                reply: Reply = launcher.receive(Reply)
            except OSError as error:
                raise ShoalError(
                    f"the coordinator of job {self.name} did not answer ({error}); "
                    f"`shoal get {self.name}` shows where the job stands"
                ) from error
        reply.check()
        return reply

    def _require_running(self, verb: str) -> JobStatus:
        if not (status := self.stored_status()).status.is_active:
            raise UsageError(
                f"job {self.name} is {status.status}, and only a running job can be {verb}"
            )
        return status

    def _require_resumable(self, *, even_if_done: bool = False) -> None:
        state = self.stored_status().status
        if state.is_active or (state is State.SUCCEEDED and not even_if_done):
            raise UsageError(
                f"job {self.name} is {state}; only a suspended or failed job can be resumed"
            )
