"""The claims of a user's jobs, in SHOAL_HOME/pool. A slot is taken only under its lock."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from shoal.backends.pool.policy import Claim
from shoal.common.job.files import write_whole
from shoal.common.job.liveness import has_live_processes
from shoal.common.job.store import JobFolder
from shoal.common.linux import try_lock


class Ledger:
    """By itself, that of a job which shares with no other."""

    def __init__(self) -> None:
        self._claims: dict[str, Claim] = {}

    def read(self) -> dict[str, Claim]:
        return dict(self._claims)

    def write(self, claims: dict[str, Claim]) -> None:
        self._claims = claims

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Raises BlockingIOError at once if another job has the lock."""
        yield


class SharedLedger(Ledger):
    def __init__(self, home: Path) -> None:
        self._home, self._folder = home, home / "pool"

    def read(self) -> dict[str, Claim]:
        """Without the claims of jobs that have ended or died. One that has only lost its
        coordinator still trains, and keeps its slots."""
        try:
            text = (self._folder / "claims.json").read_bytes()
            claims = msgspec.json.decode(text, type=dict[str, Claim])
        except (FileNotFoundError, msgspec.DecodeError):  # Each job will enter its own again.
            return {}
        jobs = self._home / "jobs"
        return {
            job: claim for job, claim in claims.items() if has_live_processes(JobFolder(jobs / job))
        }

    def write(self, claims: dict[str, Claim]) -> None:
        write_whole(self._folder / "claims.json", msgspec.json.encode(claims))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        if (lock := try_lock(self._folder / "lock")) is None:
            raise BlockingIOError(errno.EAGAIN, "another job has the pool's lock")
        try:
            yield
        finally:
            os.close(lock)
