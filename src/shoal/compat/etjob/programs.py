"""Starting and stopping one program on an etjob's workers."""

import contextlib
import os
import time

from msgspec.structs import replace

from shoal.backends.choice import backend_for
from shoal.client import orphans
from shoal.client.folder_job import FolderJob
from shoal.common.control.messages import Abort, Suspend
from shoal.common.job import processes
from shoal.common.job.lease import FolderLease
from shoal.common.job.status import State
from shoal.common.job.term import Result, Term
from shoal.compat.etjob import FOLDER_VARIABLE, LOG_VARIABLE
from shoal.compat.program import Program, on_the_workers_of
from shoal.errors import ShoalError, UsageError

_POLL = 0.05


def start_program(job: FolderJob, program: Program) -> None:
    folder = job.folder
    record, last = folder.read_record().as_submitted(), folder.read_term()
    if last is None or last.launcher is None:
        raise UsageError(f"job {job.name} has ended")
    # A program that took only some of the workers has not resized the job.
    ran_before = folder.read_record().spec
    is_resized = ran_before.min_workers < ran_before.max_workers or ran_before.is_etjob
    workers = last.wanted if is_resized else record.spec.workers
    spec = on_the_workers_of(record.spec, program, workers)
    spec = replace(
        spec, env=record.spec.env | _set_by_the_command(record.job_environment()) | program.env
    )
    current = replace(record, spec=spec, submitted=record.spec)
    backend_for(spec).check(current, spec.workers)
    term = Term(
        last.number + 1,
        job.name,
        processes.identify(os.getpid()),
        wanted=spec.workers,
        launcher=last.launcher,
    )
    if not last.ended or not FolderLease(folder).claim(term):
        raise UsageError(
            f"job {job.name} runs a program already, and its workers take one at a time"
        )
    try:
        folder.write_record(current)
        backend_for(spec).begin(folder, current, term, [])
    except ShoalError:
        folder.write_term(replace(term, holder=None, ended=True))
        raise


def result_of_program(job: FolderJob) -> Result | None:
    """None while it runs."""
    if orphans.has_a_live_program(job.folder):
        return None
    term = job.folder.read_term()
    if term and not term.ended:
        job.folder.write_term(replace(term, ended=True))
    return (term and term.result) or Result(State.FAILED, 1, "all the program's processes died")


def stop_program(job: FolderJob, failure: str = "") -> None:
    """Between steps; or at once, with a reason. Returns when it has ended."""
    is_told = False
    while result_of_program(job) is None:
        if not is_told:
            with contextlib.suppress(OSError, ShoalError):  # It is starting, or has just ended.
                job.tell(Abort(failure) if failure else Suspend())
                is_told = True
        time.sleep(_POLL)


def _set_by_the_command(before: dict[str, str]) -> dict[str, str]:
    tools = f"{os.environ[FOLDER_VARIABLE]}/bin{os.pathsep}"
    now = os.environ | {"PATH": os.environ.get("PATH", "").replace(tools, "")}
    own = FOLDER_VARIABLE, LOG_VARIABLE
    return {
        name: text for name, text in now.items() if before.get(name) != text and name not in own
    }
