"""Commands that change a job."""

from pathlib import Path

import click

from shoal.api import directory
from shoal.api.directory import Scope
from shoal.cli.options import KIND, NAME, complete_name, duration, with_options, with_scope
from shoal.client.progress import say
from shoal.common.job.spec import MAX_WORKERS
from shoal.common.job.status import State
from shoal.common.units import plural
from shoal.errors import ShoalError, UsageError


def _check_etjob(_context: click.Context, _argument: click.Parameter, word: str | None) -> None:
    if word not in (None, "etjob", "et"):
        raise UsageError(f"this command takes the job as in Arena: --name {word}")


_ETJOB = click.argument(
    "etjob",
    required=False,
    metavar="[etjob]",
    is_eager=True,
    expose_value=False,
    callback=_check_etjob,
)
_COUNT = click.IntRange(1, MAX_WORKERS)
_TIMEOUT = duration(
    "--timeout", "-t", default="5m", help="Give up after this long; with 0, ask and do not wait."
)


_BY_COUNT = with_options(
    (
        _ETJOB,
        click.option("--name", required=True, help="The job.", shell_complete=complete_name),
        click.option(
            "--count", type=_COUNT, default=1, show_default=True, help="How many workers."
        ),
        _TIMEOUT,
    )
)


@click.command
@_BY_COUNT
@with_scope
def scaleout(scope: Scope, name: str, count: int, timeout: float) -> None:
    """Add workers, and return once they train. Any that are late are withdrawn.

    Example: shoal scaleout --name mnist --count 2
    """
    _resize(scope, name, count, timeout, relative=True)


@click.command
@_BY_COUNT
@with_scope
def scalein(scope: Scope, name: str, count: int, timeout: float) -> None:
    """Remove the workers with the highest indices, between two steps.

    Example: shoal scalein --name mnist --count 1
    """
    _resize(scope, name, -count, timeout, relative=True)


@click.command
@NAME
@click.option("--workers", type=_COUNT, required=True)
@_TIMEOUT
@with_scope
def scale(scope: Scope, name: str, workers: int, timeout: float) -> None:
    """Set the number of workers.

    Example: shoal scale mnist --workers 4
    """
    _resize(scope, name, workers, timeout, relative=False)


def _resize(scope: Scope, name: str, count: int, timeout: float, *, relative: bool) -> None:
    job = directory.find(name, scope)
    is_in_effect = job.scale(count, relative=relative, timeout=timeout)
    status = job.stored_status()
    workers = plural(status.workers, "worker")
    print(f"Job {name} now has {workers}." if is_in_effect else f"Job {name} is being resized.")
    if status.autoscale:
        print("Autoscaling is off until the job is resumed.")


@click.command
@NAME
@duration("--timeout", "-t", default=None, help="Stop waiting after this long.")
@with_scope
def suspend(scope: Scope, name: str, timeout: float | None) -> None:
    """Stop a job between two steps, with a checkpoint, and free its workers.

    Example: shoal suspend mnist
    """
    status = directory.find(name, scope).suspend(timeout)
    if status.status is State.FAILED:
        raise ShoalError(status.describe_end())
    print(status.describe_end())


@click.command
@NAME
@click.option("--workers", type=_COUNT, help="[default: as many as it had]")
@click.option("--procs", "--gpus", type=_COUNT, help="Per worker.  [default: as many as it had]")
@click.option("--shards", type=_COUNT, help="Per replica.  [default: as many as it had]")
@click.option(
    "--from", "start", metavar="STEP|NAME", help="Go back to it, and set later checkpoints aside."
)
@with_scope
def resume(
    scope: Scope,
    name: str,
    workers: int | None,
    procs: int | None,
    shards: int | None,
    start: str | None,
) -> None:
    """Continue a suspended or failed job from its newest checkpoint, or from an earlier one.

    Example: shoal resume mnist --workers 4
    """
    from shoal.client.checkpoints import go_back

    job = directory.find(name, scope)
    if job.stored_status().output_is_lost and start is None:
        say("its checkpoints were lost with its launcher pod, so it starts from step 0")
    if procs or shards:
        job.reshard(procs, shards)
    job.resume(workers, None if start is None else lambda: go_back(job, start))
    print(f"Job {name} is resuming.")


@click.command
@NAME
@click.option("--out-dir", default=".", metavar="DIR", help="Gets a folder named after the job.")
@with_scope
def download(scope: Scope, name: str, out_dir: str) -> None:
    """Copy a job's weights, output, checkpoints, metrics and log.

    Example: shoal download mnist --out-dir results
    """
    from shoal.client.download import download

    print(download(directory.find(name, scope), Path(out_dir), say))


@click.command
@click.argument("names", nargs=-1, required=True, metavar="NAME...", shell_complete=complete_name)
@KIND
@with_scope
def delete(scope: Scope, names: tuple[str, ...]) -> None:
    """Stop jobs at once and forget them. An --output-dir is kept; the default one is not.

    Example: shoal delete mnist
    """
    try:
        jobs = [directory.find(name, scope) for name in dict.fromkeys(names)]
    except UsageError as error:
        raise UsageError(f"{'nothing was deleted: ' * (len(names) > 1)}{error}") from error
    for job in jobs:
        job.delete()
        print(f"Job {job.name} has been deleted.")


COMMANDS = (scaleout, scalein, scale, suspend, resume, download, delete)
