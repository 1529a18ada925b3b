"""Commands that change a job."""

from pathlib import Path
from typing import Annotated

import typer

from shoal.cli.inspect import Kind, Name
from shoal.client.job import Job
from shoal.errors import ShoalError, UsageError
from shoal.job.status import State
from shoal.units import parse_duration, plural

EtJob = Annotated[str | None, typer.Argument(metavar="[etjob]", help="Optional, as in Arena.")]
NameOption = Annotated[str, typer.Option(help="The job.")]
Count = Annotated[int, typer.Option(min=1, max=1_000_000, help="How many workers.")]
Timeout = Annotated[
    str, typer.Option("--timeout", "-t", metavar="DURATION", help="Give up after this long.")
]


def scaleout(
    name: NameOption, etjob: EtJob = None, count: Count = 1, timeout: Timeout = "5m"
) -> None:
    """Add workers, and return once they train. Any that are late are withdrawn.

    Example: shoal scaleout --name mnist --count 2
    """
    _resize(name, count, timeout, relative=True, etjob=etjob)


def scalein(
    name: NameOption, etjob: EtJob = None, count: Count = 1, timeout: Timeout = "5m"
) -> None:
    """Remove the workers with the highest indices, between two steps.

    Example: shoal scalein --name mnist --count 1
    """
    _resize(name, -count, timeout, relative=True, etjob=etjob)


def scale(name: Name, workers: Count, timeout: Timeout = "5m") -> None:
    """Set the number of workers.

    Example: shoal scale mnist --workers 4
    """
    _resize(name, workers, timeout, relative=False)


def _resize(
    name: str, count: int, timeout: str, *, relative: bool, etjob: str | None = None
) -> None:
    if etjob not in (None, "etjob", "et"):
        raise UsageError(f"unexpected argument {etjob!r}; the job is given with --name")
    job = Job.find(name)
    job.scale(count, relative=relative, timeout=parse_duration(timeout))
    print(f"Job {name} now has {plural(job.stored_status().workers, 'worker')}.")


def suspend(name: Name, timeout: Timeout = "30m") -> None:
    """Stop a job between two steps, with a checkpoint, and free its workers.

    Example: shoal suspend mnist
    """
    job, seconds = Job.find(name), parse_duration(timeout)
    job.request_suspension()
    status = job.wait(seconds)
    if status.status is State.FAILED:
        raise ShoalError(status.epitaph())
    print(status.epitaph())


def resume(
    name: Name,
    workers: Annotated[int | None, typer.Option(help="Default: as many as it had.")] = None,
) -> None:
    """Continue a suspended or failed job from its newest checkpoint.

    Example: shoal resume mnist --workers 4
    """
    from shoal.client import submission

    submission.resume(Job.find(name), workers)
    print(f"Job {name} is resuming.")


def download(
    name: Name,
    out_dir: Annotated[Path, typer.Option(help="Gets a folder named after the job.")] = Path(),
) -> None:
    """Copy a job's weights, output, checkpoints, metrics and log.

    Example: shoal download mnist --out-dir results
    """
    from shoal.client.download import download

    print(download(Job.find(name), out_dir))


def delete(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The jobs.")],
    kind: Kind = None,
) -> None:
    """Stop jobs at once and forget them. An --output-dir is kept; the default one is not.

    Example: shoal delete mnist
    """
    for job in [Job.find(name) for name in dict.fromkeys(names)]:
        job.delete()
        print(f"Job {job.name} has been deleted.")
