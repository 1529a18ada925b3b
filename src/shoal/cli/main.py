"""The entry point: finds the command, and turns errors into one line and an exit status."""

import codecs
import io
import os
import signal
import sys

import click

from shoal.cli import (
    apply,
    hardware_spec,
    inspect,
    launch,
    manage,
    operator,
    pod,
    stand_ins,
    verify,
)
from shoal.cli.doctor import command as doctor
from shoal.cli.options import DEBUG
from shoal.cli.ui import command as ui
from shoal.errors import ShoalError, UsageError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="shoal", message="shoal %(version)s")
def shoal() -> None:
    """Elastic PyTorch training: workers join, leave and die, and the weights stay the same.

    Example: shoal run --workers 2 -- python train.py
    """


for _module in (
    launch,
    apply,
    inspect,
    manage,
    verify,
    ui,
    stand_ins,
    doctor,
    hardware_spec,
    operator,
    pod,
):
    for _command in _module.COMMANDS:
        shoal.add_command(DEBUG(_command))
DEBUG(shoal)


def main() -> None:
    settings = {"debug": False}
    _print_any_text()
    try:
        sys.exit(shoal(prog_name="shoal", standalone_mode=False, obj=settings))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except Exception as error:
        if settings["debug"]:
            raise
        print(f"shoal: {_explain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError | click.UsageError | UnicodeError) else 1)


def _print_any_text() -> None:
    """An ASCII locale is one that nobody chose. In any other, what it lacks is escaped."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = codecs.lookup(stream.encoding).name
            if encoding == "ascii":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            elif encoding != "utf-8":
                stream.reconfigure(errors="backslashreplace")


def _explain(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        return error.format_message() + hint
    if isinstance(error, UnicodeEncodeError):
        if (encoding := sys.getfilesystemencoding()) != "utf-8":
            return f"{error.object!r} is not {encoding}, which this locale uses; set LC_ALL=C.UTF-8"
        return f"{error.object!r} is not valid UTF-8"
    expected = isinstance(error, ShoalError | OSError)
    return str(error) if expected else f"{error!r}; --debug shows where"
