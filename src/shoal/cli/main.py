"""The entry point: finds the command, and turns errors into one line and an exit status."""

import os
import signal
import sys

import typer

from shoal.cli import inspect, launch, manage
from shoal.errors import ShoalError, UsageError

app = typer.Typer(
    help="Elastic PyTorch training: workers join, leave and die, and the weights stay the same.",
    epilog="Example: shoal run --workers 2 -- python train.py",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMAND_FOLLOWS = {"allow_interspersed_args": False}

app.command(context_settings=_COMMAND_FOLLOWS)(launch.run)
app.command(context_settings=_COMMAND_FOLLOWS)(launch.submit)
app.command("list")(inspect.list_jobs)
app.command("ls", hidden=True)(inspect.list_jobs)
for command in (
    inspect.get,
    inspect.logs,
    inspect.wait,
    manage.scaleout,
    manage.scalein,
    manage.scale,
    manage.suspend,
    manage.resume,
    manage.download,
    manage.delete,
    launch.demo,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shoal {version('shoal')}")
        raise typer.Exit


@app.callback()
def _options(
    debug: bool = typer.Option(False, "--debug", help="Show a traceback with an error."),
    version: bool = typer.Option(
        False, "--version", is_eager=True, callback=_print_version, help="Print the version."
    ),
) -> None:
    pass


def main() -> None:
    arguments = sys.argv[1:]
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    # Accepted after the command's name too, unless it may belong to the user's program.
    debug = "--debug" in (own[:1] if own == arguments and {"run", "submit"} & {*own[:2]} else own)
    if debug:
        arguments.remove("--debug")
    try:
        sys.exit(app(arguments, prog_name="shoal", standalone_mode=False))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if debug:
            raise
        sys.exit(_report(error))


def _report(error: Exception) -> int:
    if format_message := getattr(error, "format_message", None):  # The parser's own errors.
        context = getattr(error, "ctx", None)
        hint = f" (see `{context.command_path} --help`)" if context else ""
        is_help = format_message().startswith("Usage:")
        message = f"shoal: {format_message().rstrip('.')}{hint}"
        print(format_message() if is_help else message, file=sys.stderr)
        return 2
    if isinstance(error, UnicodeEncodeError):
        error = UsageError(f"{error.object!r} is not valid UTF-8")
    expected = isinstance(error, ShoalError | OSError)
    print(f"shoal: {error if expected else f'{error!r}; --debug shows where'}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1
