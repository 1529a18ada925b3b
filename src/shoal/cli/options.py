"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shoal.errors import UsageError
from shoal.job.spec import Host
from shoal.units import parse_duration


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
NAME = click.argument("name")
# Arena's commands name the kind of job. Shoal has one kind.
KIND = click.option("--type", "-T", hidden=True, expose_value=False)
HOST_OPTIONS = (
    click.option("--hosts", "-H", metavar="HOST:SLOTS,...", help="Hosts to reach by ssh."),
    click.option("--hostfile", metavar="FILE", help="The same, with one on each line."),
    click.option(
        "--host-discovery-script", metavar="SCRIPT", help="Prints them; is run every second."
    ),
)


def read_hosts(
    text: str | None, file: str | None, script: str | None, default_slots: int
) -> tuple[tuple[Host, ...], str | None]:
    """The values of HOST_OPTIONS, as a job's hosts and discovery script."""
    from shoal.job import hosts

    if sum(given is not None for given in (text, file, script)) > 1:
        raise UsageError("give only one of --hosts, --hostfile and --host-discovery-script")
    if text is not None:
        return hosts.parse_list(text, default_slots), None
    if file is not None:
        return hosts.read_hostfile(Path(file), default_slots), None
    return (), script and hosts.locate_script(script)


def duration(*flags: str, default: str | None, help: str) -> Callable[[Any], Any]:
    """An option that reaches its command as seconds."""
    return click.option(
        *flags,
        metavar="DURATION",
        default=default,
        show_default=True,
        callback=lambda _context, _option, text: None if text is None else parse_duration(text),
        help=help,
    )
