"""The job store: one private folder per job under SHOAL_HOME.

job.json      the spec, environment and token; written at submission
status.json   the last known status; replaced whole by whoever holds the lease
terms/<n>     the lease: the highest says where the coordinator listens
log/<n>       what the job printed, in numbered files
history.jsonl its progress and events over time, for plots
daemon.log    what Shoal's own processes printed, which should be nothing
slurm/        what each Slurm job printed before its worker started
pods.json     in a launcher pod, what Kubernetes says of the workers' pods
drafts/       there too: files that workers are sending
bin/          an etjob's horovodrun, ddlrun and torchrun
parcel        the payload: a function that was submitted from Python
output/       the default output folder
"""

import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from shoal.common.job import network_fs
from shoal.common.job.log import FOLDER as LOG_FOLDER
from shoal.common.job.spec import JobSpec, check_name
from shoal.common.job.status import JobStatus
from shoal.common.job.term import Term
from shoal.errors import ShoalError, UsageError, no_such_job

FORMAT = 1

_WRITER = secrets.token_hex(4)

T = TypeVar("T")


class UnreadableError(ShoalError):
    pass


class JobRecord(Struct, frozen=True):
    format: int
    spec: JobSpec
    token: str
    environment: dict[bytes, bytes]
    """The submitter's, in bytes because it need not be text."""
    copy: str = field(default_factory=lambda: secrets.token_hex(8))
    """Hosts that do not share the job's folder each keep a copy. This tells them apart."""
    is_mirror: bool = False
    submitted: JobSpec | None = None
    """Of an etjob, once `spec` is that of a program which its command has started."""

    @classmethod
    def new(cls, spec: JobSpec) -> "JobRecord":
        return cls(FORMAT, spec, secrets.token_hex(32), dict(os.environb))

    def as_submitted(self) -> "JobRecord":
        return replace(self, spec=self.submitted or self.spec, submitted=None)

    def job_environment(self) -> dict[str, str]:
        inherited = {os.fsdecode(key): os.fsdecode(text) for key, text in self.environment.items()}
        return {"PYTHONUNBUFFERED": "1", **inherited, **self.spec.env}


class _Versioned(Struct):
    format: int


def fingerprint(token: str) -> str:
    """Tells a job from others of its name, and can be shown."""
    return hashlib.sha256(token.encode()).hexdigest()[:6]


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
            raise no_such_job(name)
        return folder

    @classmethod
    def all(cls) -> Iterator["JobFolder"]:
        jobs = home() / "jobs"
        for path in jobs.iterdir() if network_fs.is_dir(jobs) else ():
            if not path.name.startswith("."):
                yield cls(path)

    def exists(self) -> bool:
        return network_fs.is_dir(self.path)

    def create(
        self, record: JobRecord, status: JobStatus, term: Term, payload: bytes = b""
    ) -> bool:
        """Appear whole, or return False if the name is taken."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = JobFolder(Path(tempfile.mkdtemp(prefix=".new-", dir=self.path.parent)))
        (draft.path / "terms").mkdir()
        draft.daemon_log.touch()
        draft.write_term(term)
        draft.write_record(record)
        draft.write_status(status)
        if payload:
            draft.payload.write_bytes(payload)
        try:
            draft.path.rename(self.path)
        except OSError:
            shutil.rmtree(draft.path)
            if self.exists():
                return False
            raise
        return True

    def remove(self) -> None:
        hidden = self.path.rename(self.path.with_name(f".deleted-{secrets.token_hex(8)}"))
        network_fs.remove_tree(hidden)
        for remains in self.path.parent.glob(".deleted-*"):  # Of jobs that were deleted earlier.
            shutil.rmtree(remains, ignore_errors=True)

    @property
    def log(self) -> Path:
        return self.path / LOG_FOLDER

    @property
    def daemon_log(self) -> Path:
        return self.path / "daemon.log"

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def payload(self) -> Path:
        return self.path / "parcel"

    def local_side_of(self, output_dir: str) -> Path:
        """The output folder, or for a URL the one that stands in for it on this host."""
        return self.output if "://" in output_dir else Path(output_dir)

    def read_record(self) -> JobRecord:
        found = self.read("job.json", _Versioned).format
        if found > FORMAT:
            raise ShoalError(
                f"job {self.name!r} is stored in format {found}, and this Shoal reads up to "
                f"{FORMAT}; upgrade Shoal"
            )
        return self.read("job.json", JobRecord)

    def write_record(self, record: JobRecord) -> None:
        self.write("job.json", record, durable=True)

    def read_status(self) -> JobStatus:
        return self.read("status.json", JobStatus)

    def write_status(self, status: JobStatus) -> None:
        self.write("status.json", status, durable=not status.status.is_active)

    def last_term_number(self) -> int | None:
        try:
            names = network_fs.reopening(lambda: os.listdir(self.path / "terms"))  # noqa: PTH208
        except FileNotFoundError:
            return None
        return max((int(name) for name in names if name.isdigit()), default=None)

    def read_term(self, number: int | None = None) -> Term | None:
        """The highest, by default."""
        number = self.last_term_number() if number is None else number
        if number is None:
            return None
        try:
            return self.read(f"terms/{number}", Term)
        except ShoalError:  # Just claimed, or lost; a job that loses it starts its workers anew.
            return self.blank_term(number)

    def blank_term(self, number: int) -> Term:
        """What stands in for one that cannot be read."""
        return Term(number, self.name)

    def create_term(self, term: Term) -> bool:
        """A full disk still makes empty files, so the term is written before it is claimed."""
        draft, path = self._draft(f"terms/{term.number}", term), self.path / f"terms/{term.number}"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            draft.unlink()
            return False
        draft.replace(path)
        return True

    def write_term(self, term: Term) -> None:
        self.write(f"terms/{term.number}", term)

    def age_of_term(self, number: int) -> float:
        """Seconds since it was written, by the file system's clock, which need not be this one."""
        written_at = network_fs.reopening((self.path / f"terms/{number}").stat).st_mtime
        try:
            with tempfile.TemporaryFile(dir=self.path) as fresh:
                return os.fstat(fresh.fileno()).st_mtime - written_at
        except OSError:  # A full disk.
            return time.time() - written_at

    def read(self, file: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(network_fs.read_bytes(self.path / file), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            if not self.exists():
                raise UsageError(f"job {self.name!r} was deleted") from None
            raise UnreadableError(f"cannot read {self.path / file}: {error}") from error

    def write(self, file: str, value: object, *, durable: bool = False) -> None:
        self._draft(file, value, durable=durable).replace(self.path / file)

    def _draft(self, file: str, value: object, *, durable: bool = False) -> Path:
        # Forked processes have the same _WRITER, and hosts may have the same process ids.
        draft = self.path / f".draft-{_WRITER}-{os.getpid()}-{file.replace('/', '-')}"
        with draft.open("wb") as out:
            out.write(msgspec.json.encode(value))
            if durable:
                out.flush()
                os.fsync(out.fileno())
        return draft
