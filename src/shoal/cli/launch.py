"""run, submit and demo."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shoal.cli.options import duration
from shoal.cli.placement import PLACEMENT_OPTIONS, place
from shoal.cli.tables import say
from shoal.errors import UsageError
from shoal.job import output
from shoal.job.spec import JobSpec

_option = functools.partial(click.option, show_default=True)
_JOB_OPTIONS = (
    _option("--name", help="A DNS label.  [default: from the script's name]"),
    _option(
        "--workers", type=int, help="Workers to start with.  [default: the minimum, or all slots]"
    ),
    _option("--min-workers", default=1, help="With fewer, the job waits."),
    _option("--max-workers", default=1000, help="The limit for scaling out."),
    _option("--gpus", type=int, help="GPUs per worker, with one replica on each.  [default: 0]"),
    _option("--procs", type=int, help="CPU replicas per worker.  [default: 1]"),
    _option("--env", "-e", multiple=True, metavar="NAME=VALUE", help="Repeatable."),
    _option("--working-dir", default=".", metavar="DIR", help="Where COMMAND runs."),
    _option("--output-dir", metavar="DIR|URL", help="For results. A rerun resumes from it."),
    _option("--max-restarts", default=3, help="Recoveries in a row with no step between them."),
    duration("--liveness-timeout", default="3s", help="A worker silent for longer is dropped."),
    duration("--step-timeout", default="20m", help="A replica stuck for longer is replaced."),
    _option("--cpu", help="Cores per worker, where a scheduler grants them."),
    _option("--memory", help="Memory per worker, where a scheduler grants it."),
    _option("--image", help="A container image; ignored."),
    *PLACEMENT_OPTIONS,
    _option("--dry-run", is_flag=True, help="Print the job, or its sbatch scripts, and stop."),
    click.argument("command", nargs=-1, metavar="-- COMMAND..."),
)


class _JobCommand(click.Command):
    """Takes Arena's word `etjob`, which stands before the options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_etjob = args[:1] in (["etjob"], ["et"])
        # As in Arena, options may follow a quoted command.
        ctx.allow_interspersed_args = is_etjob and "--" not in args
        rest = super().parse_args(ctx, args[is_etjob:])
        ctx.params["is_etjob"] = is_etjob
        return rest


def _job_command(*, in_foreground: bool) -> Callable[[Callable[[JobSpec], int]], click.Command]:
    def decorate(start: Callable[[JobSpec], int]) -> click.Command:
        @functools.wraps(start)
        def command(dry_run: bool, **options: Any) -> int:
            from shoal.client import submission

            given_gpus = options["gpus"]
            fields = place(options, in_foreground=in_foreground)
            spec = _make_spec(given_gpus, **options, **fields)
            if not dry_run:
                return start(spec)
            print(submission.describe(spec), end="")
            return 0

        for option in reversed(_JOB_OPTIONS):
            option(command)
        return click.command(cls=_JobCommand, options_metavar="[etjob] [OPTIONS]")(command)

    return decorate


def _make_spec(
    given_gpus: int | None,
    command: tuple[str, ...],
    is_etjob: bool,
    name: str | None,
    env: tuple[str, ...],
    working_dir: str,
    output_dir: str | None,
    **as_given: Any,
) -> JobSpec:
    from shoal.job.command import parse_command, suggest_name
    from shoal.launchers.etjob import commands

    if command[:1] in (("etjob",), ("et",)):
        raise UsageError(
            f"`{command[0]}` goes before the options, as in: shoal submit etjob --name"
        )
    once = commands.read(command, is_etjob=is_etjob)
    spec = JobSpec(
        name=suggest_name(command) if name is None else name,
        command=parse_command(command) if once is None else once,
        is_etjob=once is not None,
        env=dict(map(_parse_variable, env)),
        working_dir=str(Path(working_dir).expanduser().absolute()),
        output_dir=output.normalize(output_dir) if output_dir else None,
        **as_given,
    )
    return commands.with_variables(spec, given_gpus) if spec.is_etjob else spec


def _parse_variable(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not name or not equals:
        raise UsageError(f"--env {assignment!r} is not of the form NAME=VALUE")
    return name, value


@_job_command(in_foreground=True)
def run(spec: JobSpec) -> int:
    """Run a job in the foreground, and exit with its status.

    Ctrl-C suspends the job with a checkpoint; a second one stops it at once.

    Example: shoal run --workers 2 --output-dir out -- python train.py
    """
    from shoal.cli.foreground import run_in_foreground

    return run_in_foreground(spec)


@_job_command(in_foreground=False)
def submit(spec: JobSpec) -> int:
    """Start a job in the background.

    With `etjob`, COMMAND runs once, and starts the replicas through horovodrun or torchrun.

    Example: shoal submit --name mnist --workers 2 --max-workers 8 -- python train.py
    """
    from shoal.client import submission

    submission.submit(spec)
    for note in submission.notes(spec):
        say(note)
    print(f"Job {spec.name} has been submitted.")
    print(f"Run `shoal get {spec.name}` to check its status.")
    return 0


@click.command
def demo() -> int:
    """Train on digits twice, once through resizes and a kill, and compare the weights.

    Example: shoal demo
    """
    from shoal.demo.tour import run_demo

    return run_demo()


COMMANDS = (run, submit, demo)
