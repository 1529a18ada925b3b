"""What `shoal.submit` and `shoal.get` return."""

import builtins
import contextlib
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from shoal.api.watching import watch
from shoal.client.download import download
from shoal.client.handle import Handle
from shoal.client.progress import say
from shoal.common.job.status import JobStatus, State
from shoal.common.units import parse_duration
from shoal.errors import JobFailedError

Duration = float | str


class Job:
    """A handle on a job, wherever it runs. The job does not depend on it, nor on this process."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<shoal.Job {self.name}>"

    @property
    def name(self) -> str:
        return self._handle.name

    def status(self) -> JobStatus:
        """With the fields of `shoal get -o json`, as attributes."""
        return self._handle.status()

    def logs(self, tail: int | None = None, instance: str | int | None = None) -> str:
        """What the job has printed, as `shoal logs` shows it."""
        lines = self._handle.log(None if instance is None else str(instance))
        if tail is not None:
            lines.keep_last(tail)
        return "".join(f"{line.show(is_tagged=instance is None)}\n" for line in lines.read())

    def metrics(self) -> list[dict[str, Any]]:
        """What the script has given to `run.log`, each with its `step`."""
        return [msgspec.json.decode(line) for line in self._handle.metrics().read()]

    def scale(self, workers: int, timeout: Duration = "5m") -> None:
        """Returns when that size is in effect. With a timeout of 0 it only asks."""
        self._handle.scale(workers, relative=False, timeout=_seconds(timeout))

    def wait(self, timeout: Duration | None = None) -> JobStatus:
        """Returns once it has succeeded or is suspended. Raises JobFailedError if it fails."""
        return checked(self._handle.wait(None if timeout is None else _seconds(timeout)))

    def watch(self) -> JobStatus:
        """The same as `wait`, showing its progress and output. An interrupt suspends the job."""
        return checked(watch(self._handle))

    def suspend(self) -> JobStatus:
        """Stop between two steps, with a checkpoint."""
        return checked(self._handle.suspend())

    def resume(
        self, workers: int | None = None, *, procs: int | None = None, shards: int | None = None
    ) -> None:
        """Continue a suspended or failed job from its newest checkpoint."""
        if procs is not None or shards is not None:
            self._handle.reshard(procs, shards)
        self._handle.resume(workers)

    def download(self, out_dir: str | os.PathLike[str] = ".") -> Path:
        """Returns a folder in `out_dir` with the job's output, checkpoints, metrics and log."""
        return download(self._handle, Path(out_dir).expanduser(), say)

    def delete(self) -> None:
        """Stop it at once and forget it, with its output unless that has a folder of your own."""
        self._handle.delete()


def checked(status: JobStatus) -> JobStatus:
    """The error is also of the worker's own type, where that is built in, for `except` to catch."""
    if status.status is not State.FAILED:
        return status
    text = "\n\n".join(filter(None, (status.describe_end(), status.traceback.rstrip())))
    error = JobFailedError(text)
    names = re.findall(r"^(\w+)(?::|$)", status.traceback, re.MULTILINE)
    for kind in (getattr(builtins, name, None) for name in names):
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # Some cannot be mixed in, or made from a text.
                plain = {"__str__": Exception.__str__, "__module__": "shoal"}
                error = type(JobFailedError.__name__, (JobFailedError, kind), plain)(text)
    raise error


def _seconds(duration: Duration) -> float:
    return parse_duration(duration) if isinstance(duration, str) else duration
