"""run, submit and demo."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from shoal.errors import UsageError
from shoal.job import output
from shoal.job.spec import JobSpec
from shoal.units import parse_duration


def _job_command(start: Callable[[JobSpec], int]) -> Callable[..., int]:
    """Gives `run` and `submit` their options, which are the same."""

    def command(
        command: Annotated[
            list[str] | None,
            typer.Argument(metavar="-- COMMAND...", help="Runs once per replica."),
        ] = None,
        name: Annotated[
            str | None, typer.Option(help="A DNS label. Default: made from the script's name.")
        ] = None,
        workers: Annotated[
            int | None, typer.Option(help="Workers to start with. Default: --min-workers.")
        ] = None,
        min_workers: Annotated[int, typer.Option(help="With fewer, the job waits.")] = 1,
        max_workers: Annotated[int, typer.Option(help="The limit for scaling out.")] = 1000,
        gpus: Annotated[int, typer.Option(help="GPUs per worker, with one replica on each.")] = 0,
        procs: Annotated[int | None, typer.Option(help="CPU replicas per worker.")] = None,
        cpu: Annotated[
            str | None, typer.Option(help="Cores per worker; not enforced here.")
        ] = None,
        memory: Annotated[
            str | None, typer.Option(help="Memory per worker; not enforced here.")
        ] = None,
        env: Annotated[
            list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Repeatable.")
        ] = None,
        working_dir: Annotated[Path, typer.Option(help="Where COMMAND runs.")] = Path(),
        output_dir: Annotated[
            str | None,
            typer.Option(
                help="A folder or URL for checkpoints and results. A rerun resumes there."
            ),
        ] = None,
        max_restarts: Annotated[
            int, typer.Option(help="Recoveries in a row, with no step between, before failing.")
        ] = 3,
        liveness_timeout: Annotated[
            str, typer.Option(metavar="DURATION", help="A worker silent for longer is dropped.")
        ] = "3s",
        image: Annotated[str | None, typer.Option(help="A container image; ignored here.")] = None,
        on: Annotated[str, typer.Option(metavar="BACKEND", help="Where to run.")] = "local",
    ) -> int:
        from shoal.client import submission

        if command and command[0] in ("etjob", "et"):
            raise UsageError(
                "an etjob starts its replicas through horovodrun or torchrun, which Shoal does "
                "not provide; leave `etjob` out, and give the command that each replica runs"
            )
        words = submission.parse_command(command or [])
        return start(
            JobSpec(
                name=submission.suggest_name(words) if name is None else name,
                command=words,
                working_dir=str(working_dir.expanduser().absolute()),
                output_dir=output.normalize(output_dir) if output_dir else None,
                env=dict(map(_parse_variable, env or [])),
                backend=on,
                workers=min_workers if workers is None else workers,
                min_workers=min_workers,
                max_workers=max_workers,
                gpus=gpus,
                procs=procs,
                cpu=cpu,
                memory=memory,
                image=image,
                max_restarts=max_restarts,
                liveness_timeout=parse_duration(liveness_timeout),
            )
        )

    command.__name__, command.__doc__ = start.__name__, start.__doc__
    return command


def _parse_variable(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not name or not equals:
        raise UsageError(f"--env {assignment!r} is not of the form NAME=VALUE")
    return name, value


@_job_command
def run(spec: JobSpec) -> int:
    """Run a job in the foreground, and exit with its status.

    Ctrl-C suspends the job with a checkpoint; a second one stops it at once.

    Example: shoal run --workers 2 --output-dir out -- python train.py
    """
    from shoal.cli.foreground import run_in_foreground

    return run_in_foreground(spec)


@_job_command
def submit(spec: JobSpec) -> int:
    """Start a job in the background.

    Example: shoal submit --name mnist --workers 2 --max-workers 8 -- python train.py
    """
    from shoal.client import submission

    submission.submit(spec)
    for note in submission.notes(spec):
        print(f"shoal: {note}", file=sys.stderr)
    print(f"Job {spec.name} has been submitted.")
    print(f"Run `shoal get {spec.name}` to check its status.")
    return 0


def demo() -> int:
    """Train on digits twice, once through resizes and a kill, and compare the weights.

    Example: shoal demo
    """
    from shoal.demo.tour import run_demo

    return run_demo()
