"""`shoal run`: a job's output and progress, in this terminal, until it ends."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from shoal.api import submitting
from shoal.cli.relay import Relay
from shoal.client import submission
from shoal.client.folder_job import FolderJob
from shoal.client.handle import Handle, Lines
from shoal.client.progress import describe_progress, say
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobFolder
from shoal.common.linux import STOP_SIGNALS
from shoal.compat.etjob import FOLDER_VARIABLE, LOG_VARIABLE, programs
from shoal.compat.program import Program
from shoal.errors import ShoalError

_REFRESH = 0.1
_PLAIN_PROGRESS_EVERY = 10.0


def run_in_foreground(spec: JobSpec, rank_folder: str | None = None) -> int:
    signals = _collect_signals()
    lines = _from_now_on(FolderJob(JobFolder.named(spec.name)))  # A rerun has an old log.
    relay = Relay(spec.name, lines, rank_folder, is_verbatim=bool(spec.conventions.tool))
    job = submitting.submit(spec)
    job.outlast_outages()
    if spec.pods:
        relay = Relay(job.name, job.log(), None, is_verbatim=False)
    status = job.stored_status()
    where = (
        f"this is job {job.name}"
        if spec.conventions.tool or spec.pods
        else f"job {job.name} writes to {status.output_dir}"
    )
    for note in [*submission.notes(spec), where]:
        say(note)
    handled = 0
    with _plain_progress() if spec.conventions.tool else showing_progress() as show:
        while (status := job.status()).status.is_active:
            relay.pass_on()
            if not spec.conventions.tool:
                show(status)
            if len(signals) > handled:
                _stop(job, is_by_hand=signals[handled] == signal.SIGINT, is_repeated=handled > 0)
                handled += 1
            time.sleep(max(_REFRESH, job.poll_interval))
    job.wait()
    relay.pass_on()
    if status.traceback:
        print(status.traceback.rstrip(), file=sys.stderr)
    say(status.describe_end())
    if signal.SIGINT in signals and status.status is not State.SUCCEEDED:
        return 128 + signal.SIGINT
    return status.exit_code or 0


def run_within_a_job(program: Program) -> int:
    """Its output is in the job's log in any case, so it is passed on only to somewhere else."""
    signals, job = _collect_signals(), FolderJob(JobFolder(Path(os.environ[FOLDER_VARIABLE])))
    is_logged = str(os.fstat(sys.stdout.fileno()).st_ino) == os.environ.get(LOG_VARIABLE)
    relay = Relay(
        job.name,
        _from_now_on(job),
        program.output_folder,
        is_verbatim=True,
        streams=() if is_logged else ("out",),
        shows_launcher=False,
    )
    programs.start_program(job, program)
    while (result := programs.result_of_program(job)) is None:
        relay.pass_on()
        if signals:
            programs.stop_program(job)
        time.sleep(_REFRESH)
    relay.pass_on()
    if result.state is State.SUSPENDED and not signals:
        job.request_suspension()  # The rest of the command must not run, so wait to be ended.
        while not signals:
            time.sleep(_REFRESH)
    return 128 + signals[0] if signals else result.exit_code


def _from_now_on(job: Handle) -> Lines:
    lines = job.log()
    lines.keep_last(0)
    return lines


def _collect_signals() -> list[int]:
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    return signals


def _stop(job: Handle, *, is_by_hand: bool, is_repeated: bool) -> None:
    if is_by_hand and is_repeated:  # Schedulers repeat their signals, and do not mean "now".
        job.abort("it was interrupted")
        return
    say("suspending the job" + "; Ctrl-C again stops at once" * is_by_hand)
    with contextlib.suppress(ShoalError):  # It has just ended by itself.
        job.request_suspension()


def showing_progress() -> contextlib.AbstractContextManager[Callable[[JobStatus], None]]:
    return _live_progress() if sys.stderr.isatty() else _plain_progress()


@contextlib.contextmanager
def _plain_progress() -> Iterator[Callable[[JobStatus], None]]:
    shown_at = time.monotonic()

    def show(status: JobStatus) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _PLAIN_PROGRESS_EVERY:
            shown_at = time.monotonic()
            say(describe_progress(status))

    yield show


@contextlib.contextmanager
def _live_progress() -> Iterator[Callable[[JobStatus], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(bar_width=16),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True, highlight=False),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda status: bar.update(
            task,
            description=describe_progress(status),
            completed=status.step,
            total=status.total_steps,
        )
