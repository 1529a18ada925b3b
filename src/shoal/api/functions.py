"""Starting jobs, and finding them again."""

import difflib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal.api import directory, submitting
from shoal.api.directory import Scope
from shoal.api.job import Job
from shoal.api.submitting import resolve
from shoal.backends.hosts import remote_command
from shoal.backends.slurm import containers
from shoal.client import submission
from shoal.client.progress import say
from shoal.client.request.options import Options
from shoal.common.job import payload
from shoal.common.job.command import suggest_name
from shoal.common.job.spec import JobSpec
from shoal.common.units import parse_duration
from shoal.errors import UsageError

_DURATIONS = ("liveness_timeout", "step_timeout", "ttl_after_finished")


def submit(
    work: Callable[..., object] | str | Sequence[str], /, *arguments: object, **options: Any
) -> Job:
    """Start a job in which each replica calls `work(*arguments)`, or runs that command.

    `options` are those of `shoal submit`, as in `workers=2, max_workers=8, env={"A": "b"}`.
    """
    if callable(work):
        parts = {getattr(work, "__name__", "the function"): work}
        named = parts | {f"argument {number + 1}": value for number, value in enumerate(arguments)}
        options.setdefault("name", suggest_name([f"{next(iter(parts))}.py".replace(" ", "")]))
        return send(functools.partial(work, *arguments), named, read_options(options))
    if arguments:
        raise UsageError("a command takes its arguments in one list, as in ['python', 'train.py']")
    command = [work] if isinstance(work, str) else list(map(os.fspath, work))
    return Job(submitting.submit(_resolved(read_options(options | {"command": command}))))


def get(
    name: str, *, on: str | None = None, context: str | None = None, namespace: str | None = None
) -> Job:
    """The job of that name, from whichever process it was submitted."""
    return Job(directory.find(name, Scope(on, context, namespace)))


def jobs(
    *, on: str | None = None, context: str | None = None, namespace: str | None = None
) -> list[Job]:
    """All of them, newest first."""
    scope = Scope(on, context, namespace)
    return [
        Job(directory.find_listed(status.name, status.namespace, scope))
        for status in directory.statuses(scope, say)
    ]


def apply(path: str | os.PathLike[str], **options: Any) -> None:
    """Run what a job file or manifest describes, with the options of `shoal apply`."""
    from shoal.api.applying import plan

    for step in plan(os.fspath(path), read_options(options), say):
        say(step.take())


def send(call: Callable[[], object], parts: Mapping[str, object], options: Options) -> Job:
    from shoal.api.payload.packing import pack  # It imports torch.

    spec = _resolved(replace(options, command=("python", "-m", payload.MODULE)))
    python = remote_command("")[0] if spec.spans_hosts else sys.executable
    python = containers.PYTHON if spec.container else python
    spec = replace(spec, command=(python, *spec.command[1:]), has_payload=True)
    packed = pack(call, parts, with_local_modules=spec.pods is not None)
    return Job(submitting.submit(spec, packed))


def read_options(given: Mapping[str, Any], also: Sequence[str] = ()) -> Options:
    """`also` are the caller's own keywords, which a mistake may have been meant for."""
    known = {field.name: field for field in msgspec.structs.fields(Options)}
    values = {}
    for name, value in given.items():
        if name not in known:
            alike = "".join(
                f"; write {other}" for other in difflib.get_close_matches(name, [*known, *also], 1)
            )
            raise UsageError(f"there is no option {name!r}{alike}")
        if value is not None:
            values[name] = _as_on_the_command_line(name, value, known[name].type)
    try:
        return msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise UsageError(f"the option {place.rstrip('`')} is wrong: {problem}") from error


def _as_on_the_command_line(name: str, value: Any, kind: object) -> object:
    if name in _DURATIONS and isinstance(value, str):
        return parse_duration(value)
    if name == "env" and isinstance(value, Mapping):
        return {str(key): str(text) for key, text in value.items()}
    if kind == tuple[str, ...]:
        if isinstance(value, Mapping):
            return [f"{key}={text}" for key, text in value.items()]
        return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
    is_a_scalar = isinstance(value, os.PathLike | int | float)
    return str(value) if kind == (str | None) and is_a_scalar else value


def _resolved(options: Options) -> JobSpec:
    spec, notes = resolve(options)
    for note in [*notes, *submission.notes(spec)]:
        say(note)
    return spec
