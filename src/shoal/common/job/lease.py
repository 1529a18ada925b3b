"""Who is a job's coordinator: whoever claimed the highest term, for as long as it renews it."""

import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from shoal.common.job import processes
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Term

_TIME_TO_START = 10.0
_AFTER_A_DEATH = 1.0
"""Whoever is killing a whole job, one process after another, should not race a successor."""


class Lease(Protocol):
    """Every method raises OSError if the store cannot be reached."""

    def read(self) -> Term | None: ...

    def claim(self, term: Term) -> bool:
        """False if somebody has claimed that number, or a higher one."""

    def renew(self, term: Term) -> bool:
        """False if a successor has taken over."""


class FolderLease:
    """Needs only exclusive creation of a file, which network file systems have; locks on those
    are absent, or outlive a crashed host by minutes."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder

    def read(self) -> Term | None:
        return self._folder.read_term()

    def claim(self, term: Term) -> bool:
        return self._folder.create_term(term) and self._folder.last_term_number() == term.number

    def renew(self, term: Term) -> bool:
        if self._folder.last_term_number() != term.number:
            return False
        with contextlib.suppress(OSError):  # On a full disk nobody else can claim a term either.
            self._folder.write_term(term)
        return True


def open_lease(spec: JobSpec, folder: JobFolder) -> Lease:
    return open_etcd(spec) or FolderLease(folder)


def open_etcd(spec: JobSpec) -> Lease | None:
    if not (spec.rendezvous and spec.rendezvous.etcd):
        return None
    from shoal.common.job.etcd import EtcdLease  # It needs an extra.

    return EtcdLease(spec.rendezvous)


class Vacancy:
    """Judges by this host's clock alone whether a term's holder is gone."""

    def __init__(self, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout, self._clock = timeout, clock
        self._seen: tuple[int, int] | None = None
        self._since = 0.0

    def has_come(self, term: Term) -> bool:
        """Call with each new reading of the lease. True once somebody else may claim it."""
        if term.is_vacant:
            return True
        if (term.number, term.beat) != self._seen:
            self._seen, self._since = (term.number, term.beat), self._clock()
        unchanged_for = self._clock() - self._since
        if not term.hosts:
            return unchanged_for >= _TIME_TO_START + self._timeout
        if term.holder and processes.is_here(term.holder) and not processes.find(term.holder):
            return unchanged_for >= _AFTER_A_DEATH
        return unchanged_for >= self._timeout
