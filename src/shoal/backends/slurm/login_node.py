"""What is done for a queued job from a login node, where nothing of it keeps running."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from shoal.backends.slurm import commands, submit_host
from shoal.backends.slurm.commands import BusyError, QueuedJob
from shoal.backends.slurm.scripts import SETUP_FAILED, BatchJob, batch_job, job_name
from shoal.common.job.command import check_command
from shoal.common.job.status import Instance, JobStatus, State
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Term, WorkerRecord
from shoal.errors import ShoalError, UsageError

T = TypeVar("T")

_PATIENCE = 300.0
_LISTING_LIFE = 10.0
_TIME_TO_VANISH = 60.0
_listing: tuple[float, list[QueuedJob] | None] = (-float("inf"), None)
"""When this process last asked for the queue, and what it got. It serves all jobs."""


def first_jobs(folder: JobFolder, record: JobRecord) -> list[BatchJob]:
    """The minimum's, and that of a further worker if the job can have one."""
    spec = record.spec
    extra = WorkerRecord(spec.min_workers, spec.min_workers + 1, is_preemptible=True)
    batches = [_minimum(record, 0), [extra]][: 1 + (spec.max_workers > spec.min_workers)]
    return [batch_job(folder, record, batch) for batch in batches]


def check(record: JobRecord) -> None:
    spec, env = record.spec, record.job_environment()
    assert spec.slurm is not None
    # The set-up script or the image may be what provides the command.
    is_elsewhere = spec.slurm.setup or spec.container
    check_command(("sh",) if is_elsewhere else spec.command, spec.working_dir, env)
    if spec.slurm.preemptible_options:  # Nobody would be there to see it rejected later.
        _patiently(lambda: try_out(record, skip=1))


def try_out(record: JobRecord, skip: int = 0) -> None:
    """Raises what sbatch would for the job's first Slurm jobs, and queues nothing."""
    for job in first_jobs(JobFolder.named(record.spec.name), record)[skip:]:
        _sbatch("--test-only", job, record, from_a_node=False)


def submit(job: BatchJob, record: JobRecord, *, from_a_node: bool = False) -> str:
    """Returns the Slurm job's id."""
    return commands.parse_job_id(_sbatch("--parsable", job, record, from_a_node=from_a_node))


def _sbatch(flag: str, job: BatchJob, record: JobRecord, *, from_a_node: bool) -> str:
    """A coordinator has its submitter's variables, so it has to say where it is."""
    assert record.spec.slurm is not None
    options, env, cwd = (flag, *job.options), record.job_environment(), record.spec.working_dir
    from_a_node = from_a_node or "SLURM_JOB_ID" in os.environ
    if from_a_node and (host := record.spec.slurm.submit_host):
        return submit_host.sbatch(host, options, job.script, env, cwd)
    try:
        return commands.call("sbatch", *options, script=job.script, env=env, cwd=cwd)
    except UsageError as error:
        if from_a_node:  # Each site has its own words for that rule.
            cure = "if only login nodes may call sbatch, name one with --submit-host"
            raise UsageError(f"{error}; {cure}") from error
        raise


def queue_the_minimum(folder: JobFolder, record: JobRecord, term: Term) -> None:
    (folder.path / "slurm").mkdir(exist_ok=True)
    workers = _minimum(record, term.number)
    job, tries = batch_job(folder, record, workers), 0

    def submit_once() -> str:
        nonlocal tries
        tries += 1
        # An sbatch that got no answer may have been accepted all the same.
        accepted = _unfinished(record, commands.own_jobs()) if tries > 1 else []
        return accepted[0].id if accepted else submit(job, record)

    folder.write_term(replace(term, workers=tuple(workers)))
    allocation = _patiently(submit_once)
    queued = tuple(replace(worker, allocation=allocation) for worker in workers)
    folder.write_term(replace(term, holder=None, workers=queued, is_vacant=True))


def describe_the_wait(folder: JobFolder, term: Term, status: JobStatus) -> bool:
    record = folder.read_record()
    listing = _recent_listing(folder.age_of_term(term.number))
    if listing is None:
        status.message = "Slurm does not answer"
        return True
    jobs = {job.id: job for job in _unfinished(record, listing)}
    if not jobs:
        _post_mortem(folder, term, listing, status)
        return False
    status.status, status.world_size, status.samples_per_second = State.PENDING, 0, None
    status.workers = term.wanted
    status.message = f"waiting in the queue: {next(iter(jobs.values())).describe()}"
    status.instances = [
        Instance(
            record.spec.worker_name(worker.index),
            "worker",
            "PENDING" if job.is_waiting else "STARTING",
            node="",
            pid=None,
            note=job.describe(),
            allocation=job.id,
        )
        for worker in term.workers
        if (job := jobs.get(worker.allocation))
    ]
    return True


def cancel_all(record: JobRecord) -> None:
    """Returns once they have left the queue, or only Slurm's own cleaning up remains."""
    deadline, interval = time.monotonic() + _TIME_TO_VANISH, 0.25
    while jobs := _unfinished(record, _patiently(commands.own_jobs)):
        if ids := [job.id for job in jobs if job.state != "COMPLETING"]:
            _patiently(lambda: commands.call("scancel", "--quiet", *ids))
        if time.monotonic() > deadline:
            return
        time.sleep(interval := min(2 * interval, _LISTING_LIFE))


def last_words(folder: JobFolder, allocation: str) -> str:
    with contextlib.suppress(OSError):
        path = Path(folder.path, "slurm", f"{allocation}.log")
        own = commands.own_words(path.read_bytes()[-4000:])
        own = own[-2:] if own and own[-1].startswith(SETUP_FAILED) else own[-1:]
        return "; ".join(line.removeprefix("shoal: ")[:300] for line in own)
    return ""


def _post_mortem(
    folder: JobFolder, term: Term, listing: list[QueuedJob], status: JobStatus
) -> None:
    if not term.workers:
        status.message = "its Slurm jobs have ended"
        return
    last = term.workers[-1].allocation
    state = next((job.state for job in listing if job.id == last), "")
    said, has_logs = last_words(folder, last), any(folder.path.glob("slurm/*"))
    if state == "FAILED" and not has_logs:
        said = f"it could not write to {folder.path}; set SHOAL_HOME to a folder that nodes share"
    if state == "CANCELLED":
        status.status = State.SUSPENDED
    status.message = (
        f"Slurm job {last} ended" + f" as {state}" * bool(state) + f" ({said})" * bool(said)
    )


def _minimum(record: JobRecord, term: int) -> list[WorkerRecord]:
    # Attempts are numbered as a coordinator of that term would.
    return [
        WorkerRecord(index, (term << 32) + index + 1) for index in range(record.spec.min_workers)
    ]


def _unfinished(record: JobRecord, listing: list[QueuedJob]) -> list[QueuedJob]:
    return [job for job in listing if job.name == job_name(record) and not job.has_ended]


def _recent_listing(at_most_as_old_as: float) -> list[QueuedJob] | None:
    """An older one would lack a Slurm job that was submitted since."""
    global _listing
    age = time.monotonic() - _listing[0]
    if age > min(at_most_as_old_as, _LISTING_LIFE):
        asked_at = time.monotonic()
        try:
            _listing = asked_at, commands.own_jobs()
        except ShoalError:
            _listing = time.monotonic(), None
    return _listing[1]


def _patiently(call: Callable[[], T]) -> T:
    deadline, interval = time.monotonic() + _PATIENCE, 1.0
    while True:
        try:
            return call()
        except commands.QueueFullError as error:
            raise UsageError(str(error)) from None
        except BusyError as error:
            if time.monotonic() > deadline:
                raise
            print(f"shoal: {error}; trying again in {interval:g} s", file=sys.stderr)
            time.sleep(interval)
            interval = min(2 * interval, 30.0)
