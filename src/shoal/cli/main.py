"""The entry point: finds the command, and turns errors into one line and an exit status."""

import codecs
import importlib
import io
import os
import signal
import sys

import click

from shoal.cli.options import DEBUG
from shoal.errors import ShoalError, UsageError

COMMAND_MODULES = tuple(
    f"shoal.cli.{name}"
    for name in (
        *("manage", "inspect", "launch", "apply", "stand_ins", "pod", "operator"),
        *("verify", "hardware_spec", "doctor.command", "ui.command"),
    )
)
"""Those that are quick to import come first."""


class _LazyGroup(click.Group):
    """Importing every command would take longer than most of them run."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self._import_until(cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._import_until(None)
        return super().list_commands(ctx)

    def _import_until(self, name: str | None) -> None:
        for module in COMMAND_MODULES:
            if name in self.commands:
                return
            for command in importlib.import_module(module).COMMANDS:
                if command.name not in self.commands:
                    self.add_command(DEBUG(command))


@DEBUG
@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="shoal", message="shoal %(version)s")
def shoal() -> None:
    """Elastic PyTorch training: workers join, leave and die, and the weights stay the same.

    Example: shoal run --workers 2 -- python train.py
    """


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
