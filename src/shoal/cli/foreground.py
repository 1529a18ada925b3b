"""`shoal run`: a job's output and progress, in this terminal, until it ends."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator

from shoal.cli.tables import describe_progress, say
from shoal.client import submission
from shoal.client.job import Job
from shoal.errors import ShoalError
from shoal.job import log
from shoal.job.spec import JobSpec
from shoal.job.status import JobStatus, State
from shoal.job.store import JobFolder

_REFRESH = 0.1
_PLAIN_PROGRESS_EVERY = 10.0


def run_in_foreground(spec: JobSpec) -> int:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.append(received))
    reader = log.LogReader(JobFolder.named(spec.name).log)
    reader.keep_last(0)
    job = submission.submit(spec)
    status = job.stored_status()
    for note in [*submission.notes(spec), f"job {job.name} writes to {status.output_dir}"]:
        say(note)
    handled, relay = 0, _relay(reader, job.name)
    with _live_progress() if sys.stderr.isatty() else _plain_progress() as show:
        while (status := job.status()).status.is_active:
            next(relay)
            show(status)
            if len(signals) > handled:
                _stop(job, is_by_hand=signals[handled] == signal.SIGINT, is_repeated=handled > 0)
                handled += 1
            time.sleep(_REFRESH)
    job.wait()
    next(relay)
    if status.traceback:
        print(status.traceback.rstrip(), file=sys.stderr)
    say(status.epitaph())
    if signal.SIGINT in signals and status.status is not State.SUCCEEDED:
        return 128 + signal.SIGINT
    return status.exit_code or 0


def _stop(job: Job, *, is_by_hand: bool, is_repeated: bool) -> None:
    if is_by_hand and is_repeated:  # Schedulers repeat their signals, and do not mean "now".
        job.abort("it was interrupted")
        return
    say("stopping after this step, with a checkpoint" + "; Ctrl-C again stops at once" * is_by_hand)
    with contextlib.suppress(ShoalError):  # It has just ended by itself.
        job.request_suspension()


def _relay(reader: log.LogReader, name: str) -> Iterator[None]:
    """Each `next` passes on what is new. Standard output stays as it is, for a pipe."""
    # The epitaph is said last, after the traceback.
    epitaphs = tuple(f"job {name} {state.lower()}" for state in State if not state.is_active)
    is_over = False
    while True:
        for line in reader.read():
            if line.stream == "out":
                print(line.text, flush=True)
            elif line.instance != log.LAUNCHER:
                print(f"[{line.instance}] {line.text}", file=sys.stderr)
            elif not (is_over := is_over or line.text.startswith(epitaphs)):
                say(line.text)
        yield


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
