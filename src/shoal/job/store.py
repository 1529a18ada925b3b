"""The job store: one private folder per job under SHOAL_HOME.

job.json      the spec, environment and token; written at submission
status.json   the last known status; replaced whole by the coordinator
term.json     where the coordinator listens, and what a successor must know
lease         locked by the coordinator for as long as it lives
log           every line that the job printed
daemon.log    what Shoal's own processes printed, which should be nothing
output/       the default output folder
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from shoal.errors import ShoalError, UsageError
from shoal.job.spec import JobSpec, check_name
from shoal.job.status import JobStatus
from shoal.linux import try_lock

FORMAT = 1

T = TypeVar("T")


class JobRecord(Struct, frozen=True):
    format: int
    spec: JobSpec
    token: str
    environment: dict[bytes, bytes]
    """The submitter's, in bytes because it need not be text."""

    def job_environment(self) -> dict[str, str]:
        inherited = {os.fsdecode(key): os.fsdecode(text) for key, text in self.environment.items()}
        return {"PYTHONUNBUFFERED": "1", **inherited, **self.spec.env}


class Process(Struct, frozen=True):
    pid: int
    started_at: float
    """Tells the process from a later one with the same id."""


class WorkerRecord(Struct, frozen=True):
    index: int
    attempt: int
    process: Process | None = None
    devices: tuple[str, ...] = ()


class Term(Struct, frozen=True):
    """One coordinator's time in office."""

    number: int
    address: tuple[str, int]
    process: Process
    workers: tuple[WorkerRecord, ...] = ()
    suspending: bool = False


class _Versioned(Struct):
    format: int


def home() -> Path:
    if chosen := os.environ.get("SHOAL_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "shoal"


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name

    @classmethod
    def named(cls, name: str) -> "JobFolder":
        check_name(name)
        return cls(home() / "jobs" / name)

    @classmethod
    def find(cls, name: str) -> "JobFolder":
        folder = cls.named(name)
        if not folder.exists():
            raise UsageError(f"there is no job named {name!r}; `shoal list` shows your jobs")
        return folder

    @classmethod
    def all(cls) -> Iterator["JobFolder"]:
        jobs = home() / "jobs"
        for path in jobs.iterdir() if jobs.is_dir() else ():
            if not path.name.startswith("."):
                yield cls(path)

    def exists(self) -> bool:
        return self.path.is_dir()

    def create(self, record: JobRecord, status: JobStatus) -> int | None:
        """Appear whole, with the lease already held, and return it. None if the name is taken."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = JobFolder(Path(tempfile.mkdtemp(prefix=".new-", dir=self.path.parent)))
        lease = draft.take_lease()
        assert lease is not None
        draft.write_record(record)
        draft.write_status(status)
        try:
            draft.path.rename(self.path)
        except OSError:
            os.close(lease)
            shutil.rmtree(draft.path)
            if self.exists():
                return None
            raise
        return lease

    def remove(self) -> None:
        grave = Path(tempfile.mkdtemp(prefix=".deleted-", dir=self.path.parent))
        self.path.rename(grave / self.name)
        shutil.rmtree(grave)

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def daemon_log(self) -> Path:
        return self.path / "daemon.log"

    @property
    def output(self) -> Path:
        return self.path / "output"

    def take_lease(self) -> int | None:
        return try_lock(self.path / "lease")

    def has_coordinator(self) -> bool:
        probe = try_lock(self.path / "lease", shared=True)
        if probe is not None:
            os.close(probe)
        return probe is None

    def read_record(self) -> JobRecord:
        found = self._read("job.json", _Versioned).format
        if found > FORMAT:
            raise ShoalError(
                f"job {self.name!r} is stored in format {found}, and this Shoal reads up to "
                f"{FORMAT}; upgrade Shoal"
            )
        return self._read("job.json", JobRecord)

    def write_record(self, record: JobRecord) -> None:
        self._write("job.json", record, durable=True)

    def read_status(self) -> JobStatus:
        return self._read("status.json", JobStatus)

    def write_status(self, status: JobStatus) -> None:
        self._write("status.json", status, durable=not status.status.is_active)

    def read_term(self) -> Term | None:
        try:
            return self._read("term.json", Term)
        except ShoalError:  # Soft state: a job that lost it starts its workers anew.
            return None

    def write_term(self, term: Term) -> None:
        self._write("term.json", term)

    def _read(self, file: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode((self.path / file).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            if not self.exists():
                raise UsageError(f"job {self.name!r} was deleted") from None
            raise ShoalError(f"cannot read {self.path / file}: {error}") from error

    def _write(self, file: str, value: Struct, *, durable: bool = False) -> None:
        draft = self.path / f".{file}.new"
        with draft.open("wb") as out:
            out.write(msgspec.json.encode(value))
            if durable:
                out.flush()
                os.fsync(out.fileno())
        draft.replace(self.path / file)
