"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from shoal.api.directory import Scope
from shoal.common.job.settings import PLACES
from shoal.common.job.store import JobFolder
from shoal.common.units import parse_duration

Decorator = Callable[[Any], Any]


def _set_debug(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        context.obj["debug"] = True


DEBUG = click.option(
    "--debug",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_set_debug,
    help="Show a traceback with an error.",
)


def complete_name(_context: click.Context, _argument: click.Parameter, start: str) -> list[str]:
    return sorted(folder.name for folder in JobFolder.all() if folder.name.startswith(start))


NAME = click.argument("name", shell_complete=complete_name)
# Arena's commands name the kind of job. Shoal has one kind.
KIND = click.option("--type", "-T", hidden=True, expose_value=False)
HOST_OPTIONS = (
    click.option("--hosts", "-H", metavar="HOST:SLOTS,...", help="Hosts to reach by ssh."),
    click.option("--hostfile", metavar="FILE", help="The same, with one on each line."),
    click.option(
        "--host-discovery-script", metavar="SCRIPT", help="Prints them; is run every second."
    ),
)
PLACE = click.Choice(PLACES, case_sensitive=False)
ON = click.option("--on", type=PLACE, help="Where the job is.")
CLUSTER_OPTIONS = (
    click.option("--context", help="For Kubernetes: the kubeconfig's context."),
    click.option("--namespace", "-n", help="For Kubernetes."),
)


def with_options(options: Sequence[Decorator]) -> Decorator:
    return lambda command: functools.reduce(lambda c, option: option(c), options[::-1], command)


def with_scope(command: Callable[..., Any]) -> Any:
    """The command gets the options that say where to look for jobs as one `scope`."""

    @functools.wraps(command)
    def scoped(on: str | None, context: str | None, namespace: str | None, **rest: Any) -> Any:
        return command(scope=Scope(on, context, namespace), **rest)

    return with_options((ON, *CLUSTER_OPTIONS))(scoped)


def duration(*flags: str, default: str | None, help: str) -> Decorator:
    """An option that reaches its command as seconds."""
    return click.option(
        *flags,
        metavar="DURATION",
        default=default,
        show_default=True,
        callback=lambda _context, _option, text: None if text is None else parse_duration(text),
        help=help,
    )
