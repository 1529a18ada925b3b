"""Checking a job before anything is started, and starting it."""

import contextlib
import os
from collections.abc import Callable

from msgspec.structs import replace

from shoal.backends.choice import backend_for
from shoal.backends.slurm import allocation, login_node
from shoal.client import orphans
from shoal.client.folder_job import FolderJob
from shoal.common.job import output
from shoal.common.job.launch import first_term, start_launcher
from shoal.common.job.lease import FolderLease
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import FORMAT, JobFolder, JobRecord
from shoal.common.job.term import KeptSize, Term
from shoal.errors import ShoalError, UsageError

_TIME_TO_DIE = 2.0


def submit_here(
    spec: JobSpec, payload: bytes = b"", environment: dict[bytes, bytes] | None = None
) -> FolderJob:
    """By default the job has this process's environment."""
    folder, record = JobFolder.named(spec.name), JobRecord.new(spec)
    record = replace(record, environment=environment or record.environment)
    _check(record, spec.workers)
    if folder.exists():
        return _run_again(FolderJob(folder), record, payload)
    status, term = JobStatus.first(spec, str(folder.output)), first_term(spec.name, 0, spec.workers)
    with contextlib.ExitStack() as held:
        locks = _claim(held, spec.output_dir, spec) if spec.output_dir else []
        if not folder.create(record, status, term, payload):
            raise _name_is_taken(spec.name)
        try:
            start(folder, record, term, locks)
        except UsageError:  # It was rejected, and never was a job.
            folder.remove()
            raise
    return FolderJob(folder)


def resume(job: FolderJob, workers: int | None, go_back: Callable[[], None] | None) -> None:
    status, record = job.stored_status(), job.folder.read_record().as_submitted()
    spec = record.spec
    if spec.rendezvous:
        raise UsageError(
            f"job {job.name} cannot start its own workers; run its command on each node again, "
            f"with --output-dir {status.output_dir}"
        )
    kept = _kept_size(job)
    if kept and spec.backend == "kubernetes" and kept.framework:
        workers = None  # Its resource names a size on every resumption.
    if kept and workers is not None:
        kept = kept.changed_to(workers)
    if spec.is_etjob:  # The size was that of one of its programs.
        kept = None
    elif kept and not spec.takes_what_is_free:
        workers = kept.workers
    if workers is None:
        is_chosen = status.workers >= spec.min_workers and not (
            spec.discovery_script or spec.is_dynamic
        )
        workers = status.workers if is_chosen else spec.workers
    _check(record, workers)
    _restart(job, record, workers, kept, go_back)


def reshard(job: FolderJob, procs: int | None, shards: int | None) -> None:
    record = job.folder.read_record().as_submitted()
    spec = record.spec
    if _kept_size(job):
        raise UsageError(f"job {job.name} is a plain program, which keeps its processes")
    count = spec.procs_per_worker if procs is None else procs
    sizes = {"gpus": count, "procs": None} if spec.gpus else {"procs": count}
    spec = replace(spec, shards=spec.shards if shards is None else shards, **sizes)
    _check(record := replace(record, spec=spec), spec.min_workers)
    job.folder.write_record(record)


def describe(spec: JobSpec) -> str:
    """What submitting the job would ask of a scheduler."""
    # The values may be secrets, and this may go to a log.
    spec = replace(spec, env=dict.fromkeys(spec.env, "(hidden)"))
    if spec.slurm is None:
        from shoal.common.documents.writing import to_yaml  # YAML is slow to import.

        return to_yaml(spec)
    jobs = login_node.first_jobs(JobFolder.named(spec.name), JobRecord(FORMAT, spec, "", {}))
    titles = ("# The minimum of workers:", "# Each further worker:")
    parts = [f"{title}\n{job.script}" for title, job in zip(titles, jobs, strict=False)]
    if host := spec.slurm.submit_host:
        parts.append(f"# Compute nodes pass such scripts to sbatch through `ssh {host}`.\n")
    return "\n".join(parts)


def notes(spec: JobSpec) -> list[str]:
    return backend_for(spec).notes(spec)


def _run_again(job: FolderJob, record: JobRecord, payload: bytes) -> FolderJob:
    """An ended job's name passes to a new run on the same --output-dir, which continues it."""
    spec = record.spec
    if _was_requeued(job.folder.read_record(), record):
        orphans.end_by_force(job.folder, State.SUSPENDED, "its Slurm job was requeued")
    elif spec.output_dir is None or job.folder.read_record().spec.output_dir != spec.output_dir:
        raise _name_is_taken(job.name)
    with contextlib.suppress(ShoalError):  # Processes killed a moment ago take one more to go.
        job.wait(_TIME_TO_DIE)
    if job.stored_status().status.is_active:
        raise _name_is_taken(job.name)
    kept, before = _kept_size(job), job.folder.read_record().spec
    if job.stored_status().status is State.SUCCEEDED or before.command != spec.command:
        kept = None
    elif kept and not spec.takes_what_is_free:
        kept = kept.changed_to(spec.workers) if kept.framework else None
    if payload:
        job.folder.payload.write_bytes(payload)
    _restart(job, record, spec.workers, kept)
    return job


def _was_requeued(before: JobRecord, now: JobRecord) -> bool:
    """Slurm has ended the batch script that ran `before`, and is running it again."""
    first, second = ((r.spec.allocation, r.spec.command, r.spec.output_dir) for r in (before, now))
    restarts = [allocation.restart_count(record.job_environment()) for record in (before, now)]
    return bool(now.spec.allocation) and first == second and restarts[0] < restarts[1]


def _kept_size(job: FolderJob) -> KeptSize | None:
    term = job.folder.read_term()
    return term.kept if term else None


def _restart(
    job: FolderJob,
    record: JobRecord,
    workers: int,
    kept: KeptSize | None,
    go_back: Callable[[], None] | None = None,
) -> None:
    folder = job.folder
    term = first_term(job.name, (folder.last_term_number() or 0) + 1, workers)
    term = replace(term, kept=kept)
    old = job.wait(_TIME_TO_DIE)
    with contextlib.ExitStack() as held:
        locks = _claim(held, old.output_dir, record.spec)
        if go_back:
            go_back()
        if not FolderLease(folder).claim(term):
            raise UsageError(f"job {job.name} is running already")
        folder.write_record(record)
        status = JobStatus.first(record.spec, old.output_dir)
        status.step, status.created_at, status.events = old.step, old.created_at, old.events
        status.samples_per_second_by_size = old.samples_per_second_by_size
        status.unshared_leaders, status.non_finite_step = old.unshared_leaders, old.non_finite_step
        status.goodput, status.active_seconds = old.goodput, old.active_seconds
        folder.write_status(status)
        start(folder, record, term, locks)


def start(folder: JobFolder, record: JobRecord, term: Term, locks: list[int]) -> None:
    try:
        if not record.spec.is_etjob:
            backend_for(record.spec).begin(folder, record, term, locks)
        elif not start_launcher(folder, term, locks):
            raise ShoalError(f"the launcher did not start; see {folder.daemon_log}")
    except BaseException as error:
        with contextlib.suppress(ShoalError):
            FolderJob(folder).abort(str(error) or "its submission was interrupted")
        raise


def _claim(held: contextlib.ExitStack, output_dir: str, spec: JobSpec) -> list[int]:
    lock = output.claim(output_dir, spec.lock_owner)
    if lock is None:
        return []
    held.callback(os.close, lock)
    return [lock]


def _name_is_taken(name: str) -> UsageError:
    return UsageError(
        f"a job named {name!r} exists already; choose another name, or `shoal delete {name}`"
    )


def _check(record: JobRecord, workers: int) -> None:
    spec = record.spec
    spec.check_size(workers)
    backend_for(spec).check(record, workers)
    if spec.output_dir and output.is_url(spec.output_dir):
        output.open_filesystem(spec.output_dir)
