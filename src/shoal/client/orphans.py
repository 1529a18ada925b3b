"""Whether a job that is stored as active still lives, and acting on one with no coordinator."""

import contextlib
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shoal.common.job import processes
from shoal.common.job.lease import FolderLease
from shoal.common.job.liveness import has_live_processes, processes_of
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobFolder, UnreadableError
from shoal.common.job.term import Term
from shoal.errors import EXIT_DEPARTED, ShoalError

if TYPE_CHECKING:
    from shoal.backends.base import Backend

_KILL_TIMEOUT = 30.0
_ASK_THE_SCHEDULER_AFTER = 4
"""Liveness timeouts without a renewal, by when a live agent would have taken over."""


def true_status(folder: JobFolder) -> JobStatus:
    status = folder.read_status()
    if not status.status.is_active:
        return status
    status.message, stored_message = "all its processes died", status.message
    if (term := folder.read_term()) and _is_in_a_schedulers_hands(folder, term):
        if backend_of(folder).look_after(folder, term, status):
            return status
    elif _has_processes(folder):
        return replace(status, message=stored_message)
    latest = folder.read_status()  # It may have ended in good order just now.
    if latest.status.is_active:
        record, is_suspended = folder.read_record(), status.status is State.SUSPENDED
        message = f"{status.message}; {record.spec.how_to_continue}"
        if record.is_mirror or (record.spec.rendezvous and record.spec.rendezvous.etcd):
            message = "its node on this host died; the job may have gone on elsewhere"
        state, code = (State.SUSPENDED, EXIT_DEPARTED) if is_suspended else (State.FAILED, 1)
        latest.end(state, code, message, (folder.path / "status.json").stat().st_mtime)
        latest.world_size = 0
    return latest


def take_from_the_queue(folder: JobFolder) -> Term | None:
    """Claims the next term, if all of the job is waiting in a queue."""
    term = folder.read_term()
    if term is None or not _is_in_a_schedulers_hands(folder, term):
        return None
    status = true_status(folder)
    if not status.status.is_active or any(i.status != "PENDING" for i in status.instances):
        return None
    taken = replace(term, number=term.number + 1, hosts=(), is_vacant=False)
    return taken if FolderLease(folder).claim(taken) else None


def end_by_force(folder: JobFolder, state: State, message: str) -> None:
    """Take the lease, so that nobody else can, and end what is left of the job: its processes
    here, and its place in a queue. Processes elsewhere end when they see the lease."""
    if _has_processes(folder) or _is_stored_as_active(folder):
        lease, last = FolderLease(folder), 0
        with contextlib.suppress(OSError):  # On a full disk nobody else can claim it either.
            while term := lease.read():
                last = term.number
                if lease.claim(Term(last + 1, folder.name, ended=True)):
                    break
        terms = filter(None, map(folder.read_term, range(last + 1)))
        doomed = processes.kill_trees(process for term in terms for process in processes_of(term))
        if not processes.wait_until_gone(doomed, _KILL_TIMEOUT):
            raise ShoalError(f"job {folder.name} has processes that do not end")
    with contextlib.suppress(UnreadableError, OSError):
        if (status := folder.read_status()).status.is_active:
            status.end(
                state, EXIT_DEPARTED if state is State.SUSPENDED else 1, message, time.time()
            )
            folder.write_status(status)
    with contextlib.suppress(UnreadableError):
        backend_of(folder).purge(folder.read_record())


def backend_of(folder: JobFolder) -> "type[Backend]":
    from shoal.backends.choice import backend_for  # Most commands do without.

    return backend_for(folder.read_record().spec)


def _is_stored_as_active(folder: JobFolder) -> bool:
    with contextlib.suppress(UnreadableError):
        return folder.read_status().status.is_active
    return False


def _is_in_a_schedulers_hands(folder: JobFolder, term: Term) -> bool:
    if term.is_vacant or not any(worker.allocation for worker in term.workers):
        return term.is_vacant
    timeout = folder.read_record().spec.liveness_timeout
    return folder.age_of_term(term.number) > _ASK_THE_SCHEDULER_AFTER * timeout


def _has_processes(folder: JobFolder) -> bool:
    launcher = term.launcher if (term := folder.read_term()) else None
    if launcher and (processes.find(launcher) or not processes.is_here(launcher)):
        return True
    return has_live_processes(folder)


def has_a_live_program(folder: JobFolder) -> bool:
    """For an etjob, which may outlast its programs."""
    term = folder.read_term()
    if term and not term.ended and _is_in_a_schedulers_hands(folder, term):
        return true_status(folder).status.is_active
    return has_live_processes(folder)
