"""`shoal verify`."""

import signal
import sys
import time
import traceback

import click

from shoal.api import directory
from shoal.api.directory import Scope
from shoal.cli.options import NAME, with_scope
from shoal.client.handle import Handle
from shoal.client.progress import say
from shoal.common.job.status import JobStatus
from shoal.common.units import plural
from shoal.errors import ShoalError, UsageError

_DIFFERENT, _UNKNOWN = 1, 3
_NAMED = 8


@click.command
@NAME
@click.option(
    "--from", "start", metavar="STEP|NAME", help="0 is the start.  [default: the last but one]"
)
@with_scope
def verify(scope: Scope, name: str, start: str | None) -> int:
    """Train again, here, from one of a job's checkpoints to the next, and compare the bits.

    Exits with 0 if they agree, 1 if they differ, and 3 if that could not be found out.

    Example: shoal verify mnist --from 400
    """
    from shoal.client import verification

    for number in (signal.SIGTERM, signal.SIGHUP):  # As on Ctrl-C, the rerun is removed.
        signal.signal(number, signal.default_int_handler)
    try:
        found = verification.verify(directory.find(name, scope), start, say, _watch)
    except UsageError:
        raise
    except Exception as error:  # Any other command exits with 1, which here is a finding.
        if click.get_current_context().obj["debug"]:
            traceback.print_exc()
        say(str(error) if isinstance(error, ShoalError | OSError) else repr(error))
        return _UNKNOWN
    stored, repeated = found.stored, found.repeated
    span = f"From step {found.first_step} to step {found.last_step}"
    if not (paths := stored.differences(repeated)):
        compared = f"{plural(len(stored.tensors), 'tensor')} and {len(stored.values)} other values"
        print(f"{span}, job {name} is reproduced bit for bit: {compared}.")
        return 0
    print(f"{span}, job {name} is not reproduced. These differ:")
    print(*(f"  {path}" for path in paths[:_NAMED]), sep="\n")
    if len(paths) > _NAMED:
        print(f"  and {len(paths) - _NAMED} more")
    if stored.platform != repeated.platform:
        print(f"That may be all: it ran with {stored.platform}, and here is {repeated.platform}.")
    elif not stored.is_exact:
        print("That may be all: the job has mixed hardware or library versions.")
    else:
        print("Look for an edit to the script or its data, a faulty device, or a random kernel.")
    return _DIFFERENT


def _watch(rerun: Handle) -> JobStatus:
    from shoal.cli.foreground import showing_progress

    with showing_progress() as show:
        while (status := rerun.status()).status.is_active:
            show(status)
            time.sleep(2 * rerun.poll_interval)
    if status.traceback:
        print(status.traceback.rstrip(), file=sys.stderr)
    return status


COMMANDS = (verify,)
