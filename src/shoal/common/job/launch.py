"""Starting a job's coordinator: at submission, on resuming, or in place of a dead one."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from shoal.common.job import processes
from shoal.common.job.lease import Lease, Vacancy
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process, Term

_TRIES = 3


def module_command(module: str, *arguments: str) -> list[str]:
    # -P keeps files in the user's folder from shadowing the modules that Shoal imports.
    return [sys.executable, "-P", "-m", module, *arguments]


def first_term(job: str, number: int, workers: int) -> Term:
    """What this process holds while it starts a job's first coordinator."""
    return Term(number, job, processes.identify(os.getpid()), wanted=workers)


def start_coordinator(
    folder: JobFolder,
    interim: Term,
    *,
    locks: Sequence[int] = (),
    listener: socket.socket | None = None,
) -> bool:
    """Returns once it holds the next term, or False if it gave up. It inherits `locks`."""
    return _start_daemon("shoal.controlplane.coordinator", folder, interim, locks, listener)


def start_launcher(folder: JobFolder, interim: Term, locks: Sequence[int]) -> bool:
    """The same for the process that runs an etjob's command."""
    return _start_daemon("shoal.compat.etjob", folder, interim, locks, None)


def report_ready() -> None:
    """A daemon's answer to whoever started it."""
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"ready\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _start_daemon(
    module: str,
    folder: JobFolder,
    interim: Term,
    locks: Sequence[int],
    listener: socket.socket | None,
) -> bool:
    sockets = [listener.fileno()] if listener else []
    arguments = map(str, (folder.path, interim.number, *sockets))
    with folder.daemon_log.open("ab") as log:
        answer = subprocess.run(
            module_command(module, *arguments),
            env=folder.read_record().job_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[*locks, *sockets],
            start_new_session=True,  # The job outlives the terminal.
        )
    return bool(answer.stdout)


class Failover:
    """Starts a coordinator in place of one that is gone."""

    def __init__(self, folder: JobFolder, lease: Lease, timeout: float) -> None:
        self._folder, self._lease = folder, lease
        self._vacancy = Vacancy(timeout)
        self._tries = 0
        self.last_started: int | None = None
        """The term of the coordinator that this process started last."""
        self.first_beat = 0
        """Where that one's count of renewals began."""

    @property
    def is_hopeless(self) -> bool:
        """Successors keep dying as they start."""
        return self._tries >= _TRIES

    def on_contact(self) -> None:
        self._tries = 0

    def own_coordinator(self) -> Process | None:
        """The one that this process started."""
        term = None if self.last_started is None else self._folder.read_term(self.last_started)
        return term.holder if term and term.hosts else None

    def consider(self, term: Term) -> None:
        """Call with each new reading of the lease."""
        if not self._vacancy.has_come(term):
            return
        interim = replace(
            term,
            number=term.number + 1,
            holder=processes.identify(os.getpid()),
            hosts=(),
            is_vacant=False,
            follows_a_loss=not term.is_vacant,
        )
        if self._lease.claim(interim):
            start_coordinator(self._folder, interim)
            self._tries, self.last_started = self._tries + 1, interim.number + 1
            self.first_beat = interim.beat
