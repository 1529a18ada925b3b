"""list, get, logs and wait."""

import sys
import time
from enum import StrEnum
from typing import Annotated

import msgspec
import typer

from shoal.cli import tables
from shoal.client.job import Job, all_statuses
from shoal.job.status import State
from shoal.units import parse_duration

_FOLLOW_POLL = 0.1


class Format(StrEnum):
    JSON = "json"
    YAML = "yaml"
    WIDE = "wide"


Name = Annotated[str, typer.Argument(metavar="NAME", help="The job.")]
FormatOption = Annotated[Format | None, typer.Option("--output", "-o", case_sensitive=False)]
# Arena's commands name the kind of job. Shoal has one kind.
Kind = Annotated[str | None, typer.Option("--type", "-T", hidden=True)]


def list_jobs(form: FormatOption = None, kind: Kind = None) -> None:
    """List jobs, newest first. Ended jobs stay until they are deleted.

    Example: shoal list -o wide
    """
    statuses = all_statuses()
    print(_as_data(statuses, form) or tables.job_list(statuses, wide=form is Format.WIDE))


def get(name: Name, form: FormatOption = None, kind: Kind = None) -> None:
    """Show a job's instances, progress and recent events.

    Example: shoal get mnist -o json
    """
    status = Job.find(name).status()
    print(_as_data(status, form) or tables.job_details(status, wide=form is Format.WIDE))


def logs(
    name: Name,
    tail: Annotated[int, typer.Option("--tail", "-t", min=-1, help="Last lines only.")] = -1,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    instance: Annotated[
        str | None, typer.Option("--instance", "-i", help="One instance, by name or index.")
    ] = None,
    kind: Kind = None,
) -> None:
    """Print what a job's instances printed.

    Example: shoal logs mnist --tail 10 -f
    """
    job = Job.find(name)
    reader = job.log(instance)
    if tail >= 0:
        reader.keep_last(tail)
    while True:
        more = follow and job.stored_status().status.is_active
        for line in reader.read():
            print(line.text if instance else f"[{line.instance}] {line.text}")
        sys.stdout.flush()
        if not more:
            return
        time.sleep(_FOLLOW_POLL)


def wait(
    name: Name,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after.")] = None,
) -> int:
    """Wait for a job to end, and exit with its status.

    Example: shoal wait mnist --timeout 1h
    """
    status = Job.find(name).wait(None if timeout is None else parse_duration(timeout))
    if status.status is State.SUCCEEDED:
        print(status.epitaph())
    else:
        print(f"shoal: {status.epitaph()}", file=sys.stderr)
    return status.exit_code or 0


def _as_data(value: object, form: Format | None) -> str | None:
    if form is Format.JSON:
        return msgspec.json.format(msgspec.json.encode(value)).decode()
    return msgspec.yaml.encode(value).decode().rstrip() if form is Format.YAML else None
