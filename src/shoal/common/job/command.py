"""A job's command: reading it, naming the job after it, and checking that it can run."""

import itertools
import os
import re
import secrets
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from shoal.common.job.spec import MAX_NAME_LENGTH
from shoal.errors import EXIT_DEPARTED, UsageError

_SHELL_SYNTAX = re.compile(r"""[|&;<>()$`*?\[\]{}~#\n]|^\s*\w+=|^\s*(exit|exec|cd|set|\.)\s""")
# With the trap, a signal to the whole process tree lets the replica leave between steps,
# instead of killing the shell above it, and the rest of the line is not run.
_SHELL_PREAMBLE = f"trap 'exit {EXIT_DEPARTED}' TERM USR1; "


def parse_command(words: Sequence[str]) -> tuple[str, ...]:
    """Several words are an argument list. A single one is a line for the shell."""
    if len(words) != 1 or Path(words[0][:255]).is_file():
        return tuple(words)
    if _SHELL_SYNTAX.search(words[0]):
        return ("sh", "-c", _SHELL_PREAMBLE + words[0])
    try:
        return tuple(shlex.split(words[0]))
    except ValueError as error:
        raise UsageError(f"cannot read the command {words[0]!r}: {error}") from error


def execute(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), env)


def suggest_name(command: Sequence[str]) -> str:
    modules = (
        name.rpartition(".")[2] for flag, name in itertools.pairwise(command) if flag == "-m"
    )
    words = (part for word in command for part in word.split())
    script = next((word for word in words if word.endswith((".py", ".sh"))), next(modules, "job"))
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[: MAX_NAME_LENGTH - 7]
    return f"{stem.strip('-') or 'job'}-{secrets.token_hex(3)}"


def check_command(command: Sequence[str], working_dir: str, env: Mapping[str, str]) -> None:
    if not Path(working_dir).is_dir():
        raise UsageError(f"the working folder {working_dir} does not exist")
    program, *arguments = command
    path = Path(working_dir, program)
    if not shutil.which(path if os.sep in program else program, path=env.get("PATH")):
        if path.is_file():
            cure = f"try: -- python {program}" if path.suffix == ".py" else "try chmod +x and ./"
            raise UsageError(f"{program!r} is not an executable command; {cure}")
        raise UsageError(f"command not found: {program!r}")
    is_python = Path(program).name.startswith("python")
    script = next((word for word in arguments if word != "-u"), "") if is_python else ""
    if script.endswith(".py") and not Path(working_dir, script).exists():
        raise UsageError(f"there is no script {script!r} in {working_dir}")
