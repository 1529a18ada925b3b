"""Whether a job's workers or coordinator still run, as far as this host can tell."""

from shoal.common.job import processes
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process, Term
from shoal.errors import ShoalError

_GIVEN_UP_AFTER = 30.0
"""Without a renewal of the lease, for a job whose processes this host cannot see."""


def has_live_processes(folder: JobFolder) -> bool:
    """Agents that have lost their coordinator are about to start another."""
    term = folder.read_term()
    if term is None or term.ended:
        return False
    known = processes_of(term) + ([term.holder] if term.holder else [])
    if any(map(processes.find, known)):
        return True
    if known and all(map(processes.is_here, known)):
        return False
    try:
        overdue = folder.age_of_term(term.number) - _GIVEN_UP_AFTER
        return overdue < 0 or overdue < folder.read_record().spec.liveness_timeout
    except (OSError, ShoalError) as error:
        # A job that was deleted or damaged is over, but a file server's trouble says nothing of it.
        cause = error.__cause__ or error
        return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)


def processes_of(term: Term) -> list[Process]:
    """The holder of a term without an address only starts a coordinator, and may be a user's."""
    coordinator = [term.holder] if term.hosts else []
    return [p for p in (*coordinator, *(worker.process for worker in term.workers)) if p]
