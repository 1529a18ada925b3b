"""Arguments and options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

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
