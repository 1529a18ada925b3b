"""Checking a job before anything is started, and starting it."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from shoal.backends import gpus
from shoal.client.job import Job
from shoal.errors import ShoalError, UsageError
from shoal.job import output
from shoal.job.launch import start_coordinator
from shoal.job.spec import MAX_NAME_LENGTH, JobSpec
from shoal.job.status import JobStatus, State
from shoal.job.store import FORMAT, JobFolder, JobRecord
from shoal.units import plural

_SHELL_SYNTAX = re.compile(r"""[|&;<>()$`*?\[\]{}~#\n]|^\s*\w+=|^\s*(exit|exec|cd|set|\.)\s""")
# With the trap, a signal to the whole process tree lets the replica leave between steps,
# instead of killing the shell above it.
_SHELL_PREAMBLE = "trap : TERM USR1; "
_LEASE_TIMEOUT = 2.0


def parse_command(words: Sequence[str]) -> tuple[str, ...]:
    """Several words are an argument list. A single one is a line for the shell."""
    if len(words) != 1 or Path(words[0][:255]).is_file():
        return tuple(words)
    if _SHELL_SYNTAX.search(words[0]):
        return ("sh", "-c", _SHELL_PREAMBLE + words[0])
    try:
        return tuple(shlex.split(words[0]))
    except ValueError as error:
        raise UsageError(f"cannot read the command {words[0]!r}: {error}") from error


def suggest_name(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), "job")
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[: MAX_NAME_LENGTH - 7]
    return f"{stem.strip('-') or 'job'}-{secrets.token_hex(3)}"


def submit(spec: JobSpec) -> Job:
    folder = JobFolder.named(spec.name)
    record = JobRecord(FORMAT, spec, secrets.token_hex(32), dict(os.environb))
    _check(record, spec.workers)
    if folder.exists():
        return _run_again(Job(folder), record)
    status = JobStatus(
        name=spec.name,
        workers=spec.workers,
        output_dir=spec.output_dir or str(folder.output),
        created_at=time.time(),
    )
    with contextlib.ExitStack() as held:
        locks = _claim(held, spec.output_dir, spec.name) if spec.output_dir else []
        if (lease := folder.create(record, status)) is None:
            raise _name_is_taken(spec.name)
        held.callback(os.close, lease)
        locks = locks or _claim(held, status.output_dir, spec.name)
        start_coordinator(folder, [lease, *locks])
    return Job(folder)


def resume(job: Job, workers: int | None = None) -> None:
    """Start an ended job again; it continues from its newest checkpoint."""
    status, record = job.stored_status(), job.folder.read_record()
    if status.status.is_active or status.status is State.SUCCEEDED:
        raise UsageError(
            f"job {job.name} is {status.status}; only a suspended or failed job can be resumed"
        )
    if workers is None:
        spec = record.spec
        workers = status.workers if status.workers >= spec.min_workers else spec.workers
    _check(record, workers)
    _restart(job, record, workers)


def notes(spec: JobSpec) -> list[str]:
    """What the user may expect of this job, and will not get."""
    given = {"--image": spec.image, "--cpu": spec.cpu, "--memory": spec.memory}
    ignored = [flag for flag, value in given.items() if value]
    found = [f"{', '.join(ignored)}: ignored on this machine"] if ignored else []
    if not spec.gpus and (idle := gpus.visible_gpus()):
        found.append(f"this job trains on the CPU; --gpus would use the {plural(len(idle), 'GPU')}")
    return found


def _run_again(job: Job, record: JobRecord) -> Job:
    """An ended job's name passes to a new run on the same --output-dir, which continues it."""
    spec = record.spec
    if spec.output_dir is None or job.folder.read_record().spec.output_dir != spec.output_dir:
        raise _name_is_taken(job.name)
    with contextlib.suppress(ShoalError):  # Processes killed a moment ago take one more to go.
        job.wait(_LEASE_TIMEOUT)
    if job.stored_status().status.is_active:
        raise _name_is_taken(job.name)
    _restart(job, record, spec.workers)
    return job


def _restart(job: Job, record: JobRecord, workers: int) -> None:
    folder = job.folder
    deadline = time.monotonic() + _LEASE_TIMEOUT
    while (lease := folder.take_lease()) is None:
        if time.monotonic() > deadline:
            raise UsageError(f"job {job.name} is running already")
        time.sleep(0.01)
    with contextlib.ExitStack() as held:
        held.callback(os.close, lease)
        old = folder.read_status()
        locks = _claim(held, old.output_dir, job.name)
        folder.write_record(record)
        folder.write_status(
            JobStatus(
                name=job.name,
                step=old.step,
                workers=workers,
                output_dir=old.output_dir,
                created_at=old.created_at,
                events=old.events,
            )
        )
        start_coordinator(folder, [lease, *locks])


def _claim(held: contextlib.ExitStack, output_dir: str, name: str) -> list[int]:
    lock = output.claim(output_dir, f"job {name}")
    if lock is None:
        return []
    held.callback(os.close, lock)
    return [lock]


def _name_is_taken(name: str) -> UsageError:
    return UsageError(
        f"a job named {name!r} exists already; choose another --name, or `shoal delete {name}`"
    )


def _check(record: JobRecord, workers: int) -> None:
    spec, env = record.spec, record.job_environment()
    if spec.backend != "local":
        raise UsageError(f"--on {spec.backend} is not available; jobs run --on local")
    spec.check_size(workers)
    if not Path(spec.working_dir).is_dir():
        raise UsageError(f"the working folder {spec.working_dir} does not exist")
    program, *arguments = spec.command
    path = Path(spec.working_dir, program)
    if not shutil.which(path if os.sep in program else program, path=env.get("PATH")):
        if path.is_file():
            cure = f"try: -- python {program}" if path.suffix == ".py" else "try chmod +x and ./"
            raise UsageError(f"{program!r} is not an executable command; {cure}")
        raise UsageError(f"command not found: {program!r}")
    script = arguments[0] if arguments and Path(program).name.startswith("python") else ""
    if script.endswith(".py") and not Path(spec.working_dir, script).exists():
        raise UsageError(f"there is no script {script!r} in {spec.working_dir}")
    if spec.gpus:
        gpus.check_enough(gpus.visible_gpus(env), workers, spec.gpus)
    if spec.output_dir and output.is_url(spec.output_dir):
        output.open_filesystem(spec.output_dir)
