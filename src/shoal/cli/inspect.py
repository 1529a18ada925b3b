"""list, get, logs and wait."""

import sys
import time

import click
import msgspec

from shoal.cli import tables
from shoal.cli.options import KIND, NAME, duration
from shoal.client.job import Job, all_statuses
from shoal.job.status import State

_FOLLOW_POLL = 0.1
_FORMAT = click.option(
    "--output", "-o", "form", type=click.Choice(["json", "yaml", "wide"], case_sensitive=False)
)


@click.command("list")
@_FORMAT
@KIND
def list_jobs(form: str | None) -> None:
    """List jobs, newest first. Ended jobs stay until they are deleted.

    Example: shoal list -o wide
    """
    statuses = all_statuses()
    print(_as_data(statuses, form) or tables.job_list(statuses, wide=form == "wide"))


@click.command
@NAME
@_FORMAT
@KIND
def get(name: str, form: str | None) -> None:
    """Show a job's instances, progress and recent events.

    Example: shoal get mnist -o json
    """
    status = Job.find(name).status()
    print(_as_data(status, form) or tables.job_details(status, wide=form == "wide"))


@click.command
@NAME
@click.option("--tail", "-t", default=-1, metavar="N", help="Only the last N lines.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@click.option("--instance", "-i", help="One instance, by name or index.")
@KIND
def logs(name: str, tail: int, follow: bool, instance: str | None) -> None:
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


@click.command
@NAME
@duration("--timeout", default=None, help="Give up after this long.")
def wait(name: str, timeout: float | None) -> int:
    """Wait for a job to end, and exit with its status.

    Example: shoal wait mnist --timeout 1h
    """
    status = Job.find(name).wait(timeout)
    if status.status is State.SUCCEEDED:
        print(status.epitaph())
    else:
        print(f"shoal: {status.epitaph()}", file=sys.stderr)
    return status.exit_code or 0


def _as_data(value: object, form: str | None) -> str | None:
    if form == "json":
        return msgspec.json.format(msgspec.json.encode(value)).decode()
    return msgspec.yaml.encode(value).decode().rstrip() if form == "yaml" else None


COMMANDS = (list_jobs, get, logs, wait)
