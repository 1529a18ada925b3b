"""run, submit and demo."""

import functools
from collections.abc import Callable
from typing import Any

import click

from shoal.api import submitting
from shoal.cli.options import duration, with_options
from shoal.cli.placement import PLACEMENT_OPTIONS, POD_OPTIONS
from shoal.client import submission
from shoal.client.progress import say
from shoal.client.request.options import Options, parse_pairs
from shoal.common.job.spec import DEFAULT_MAX_WORKERS, JobSpec
from shoal.errors import UsageError


def _read_size(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    if text is None or text == "auto":
        return text
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither an integer nor auto.") from None


_option = functools.partial(click.option, show_default=True)
_JOB_OPTIONS = (
    _option("--name", help="A DNS label.  [default: from the script's name]"),
    _option(
        "--workers",
        metavar="N|auto",
        callback=_read_size,
        help="With auto, the job's share of the pool.  [default: the minimum, or all slots]",
    ),
    _option(
        "--min-workers",
        type=int,
        help="With fewer, the job waits. If given, Shoal may resize a plain program.  [default: 1]",
    ),
    _option("--max-workers", default=DEFAULT_MAX_WORKERS, help="The limit for scaling out."),
    _option("--autoscale", is_flag=True, help="Find the largest size that pays, within those."),
    _option("--gpus", type=int, help="GPUs per worker, with one process on each.  [default: 0]"),
    _option("--procs", type=int, help="CPU processes per worker.  [default: 1]"),
    _option("--shards", default=1, help="Processes that shard one replica of the model."),
    _option("--env", "-e", multiple=True, metavar="NAME=VALUE", help="Repeatable."),
    _option("--working-dir", metavar="DIR", help="Where COMMAND runs.  [default: here]"),
    _option("--output-dir", metavar="DIR|URL", help="For results. A rerun resumes from it."),
    _option("--from", "start_from", metavar="PATH", help="Another job's checkpoint or output."),
    _option("--max-restarts", default=3, help="Recoveries in a row with no step between them."),
    duration("--liveness-timeout", default="3s", help="A worker silent for longer is dropped."),
    duration("--step-timeout", default="20m", help="A replica stuck for longer is replaced."),
    _option("--cpu", help="Cores per worker, where a scheduler grants them."),
    _option("--memory", help="Memory per worker, where a scheduler grants it."),
    _option("--image", help="For Kubernetes or --container-runtime: one with Shoal installed."),
    *PLACEMENT_OPTIONS,
    *POD_OPTIONS,
    _option("--tensorboard", is_flag=True, hidden=True),
    _option("--logdir", hidden=True),
    _option("--dry-run", is_flag=True, help="Print what would be submitted, and stop."),
    click.argument("command", nargs=-1, metavar="-- COMMAND..."),
)


class _JobCommand(click.Command):
    """Takes Arena's word `etjob`, which stands before the options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_etjob = args[:1] in (["etjob"], ["et"])
        # As in Arena, options may follow a quoted command.
        ctx.allow_interspersed_args = is_etjob and "--" not in args
        rest = super().parse_args(ctx, args[is_etjob:])
        ctx.params["etjob"] = is_etjob
        return rest


def _job_command(*, in_foreground: bool) -> Callable[[Callable[[JobSpec], int]], click.Command]:
    def decorate(start: Callable[[JobSpec], int]) -> click.Command:
        @functools.wraps(start)
        def command(dry_run: bool, tensorboard: bool, logdir: str | None, **given: Any) -> int:
            spec, notes = submitting.resolve(_as_options(**given), in_foreground=in_foreground)
            if tensorboard or logdir:
                notes.append("--tensorboard, --logdir: ignored; point TensorBoard at the output")
            for note in notes:
                say(note)
            if not dry_run:
                return start(spec)
            print(submitting.describe(spec), end="")
            return 0

        as_a_command = click.command(cls=_JobCommand, options_metavar="[etjob] [OPTIONS]")
        made: click.Command = as_a_command(with_options(_JOB_OPTIONS)(command))
        return made

    return decorate


def _as_options(command: tuple[str, ...], env: tuple[str, ...], **rest: Any) -> Options:
    if command[:1] in (("etjob",), ("et",)):
        raise UsageError(
            f"`{command[0]}` goes before the options, as in: shoal submit etjob --name"
        )
    words = (" ".join(command),) if rest["etjob"] else command  # As Arena joins them.
    return Options(command=words, env=parse_pairs("--env", env), **rest)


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
    submitting.submit(spec)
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
    from shoal.cli.demo.tour import run_demo

    return run_demo()


COMMANDS = (run, submit, demo)
