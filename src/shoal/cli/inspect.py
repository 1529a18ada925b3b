"""Commands that show jobs, and change nothing."""

import sys
import time

import click
import msgspec

from shoal.api import directory
from shoal.api.directory import Scope
from shoal.cli import tables
from shoal.cli.options import KIND, NAME, duration, with_scope
from shoal.client.progress import say
from shoal.common.job.status import State

_FORMAT = click.option(
    "--output", "-o", "form", type=click.Choice(["json", "yaml", "wide"], case_sensitive=False)
)


@click.command("list")
@click.option("--all-namespaces", "-A", is_flag=True, help="On Kubernetes, in every namespace.")
@_FORMAT
@KIND
@with_scope
def list_jobs(scope: Scope, form: str | None, all_namespaces: bool) -> None:
    """List jobs, newest first. Ended jobs stay until they are deleted.

    Example: shoal list -o wide
    """
    scope = scope._replace(on="kubernetes") if all_namespaces else scope
    statuses = directory.statuses(scope, say, in_all_namespaces=all_namespaces)
    print(_as_data(statuses, form) or tables.job_list(statuses, wide=form == "wide"))


@click.command
@NAME
@_FORMAT
@KIND
@with_scope
def get(scope: Scope, name: str, form: str | None) -> None:
    """Show a job's instances, progress and recent events.

    Example: shoal get mnist -o json
    """
    status = directory.find(name, scope).status()
    print(_as_data(status, form) or tables.job_details(status, wide=form == "wide"))


@click.command
@NAME
@click.option("--tail", "-t", default=-1, metavar="N", help="Only the last N lines.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@click.option("--instance", "-i", help="One instance, by name or index.")
@KIND
@with_scope
def logs(scope: Scope, name: str, tail: int, follow: bool, instance: str | None) -> None:
    """Print what a job's instances printed.

    Example: shoal logs mnist --tail 10 -f
    """
    job = directory.find(name, scope)
    reader = job.log(instance)
    if follow:
        job.outlast_outages()
    if tail >= 0:
        reader.keep_last(tail)
    is_empty = tail != 0
    while True:
        more = follow and job.stored_status().status.is_active
        for line in reader.read():
            is_empty = False
            print(line.show(is_tagged=not instance))
        sys.stdout.flush()
        if not more:
            if is_empty and (status := job.stored_status()).message:
                say(f"nothing is logged; the job is {status.status}: {status.message}")
            return
        time.sleep(job.poll_interval)


@click.command
@NAME
@duration("--timeout", default=None, help="Give up after this long.")
@with_scope
def wait(scope: Scope, name: str, timeout: float | None) -> int:
    """Wait for a job to end, and exit with its status.

    Example: shoal wait mnist --timeout 1h
    """
    status = directory.find(name, scope).wait(timeout)
    if status.status is State.SUCCEEDED:
        print(status.describe_end())
    else:
        print(f"shoal: {status.describe_end()}", file=sys.stderr)
    return status.exit_code or 0


@click.command
@NAME
@_FORMAT
@with_scope
def checkpoints(scope: Scope, name: str, form: str | None) -> None:
    """List a job's checkpoints. It would resume from the last one.

    Example: shoal checkpoints mnist -o json
    """
    from shoal.client.checkpoints import list_checkpoints

    found = list_checkpoints(directory.find(name, scope))
    print(_as_data(found, form) or tables.checkpoints(found))


@click.command
@NAME
@with_scope
def stacks(scope: Scope, name: str) -> None:
    """Show each replica's Python stack. The job trains on.

    Example: shoal stacks mnist
    """
    print(directory.find(name, scope).stacks())


@click.command
@_FORMAT
def top(form: str | None) -> None:
    """Show which job holds which slots of the pool, on this machine and over ssh.

    Example: shoal top
    """
    from shoal.client.pool import survey

    pool = survey()
    print(_as_data(pool, form) or tables.pool(pool))


def _as_data(value: object, form: str | None) -> str | None:
    if form == "json":
        return msgspec.json.format(msgspec.json.encode(value)).decode()
    if form == "yaml":
        from shoal.common.documents.writing import to_yaml

        return to_yaml(value).rstrip()
    return None


COMMANDS = (list_jobs, get, logs, wait, checkpoints, stacks, top)
