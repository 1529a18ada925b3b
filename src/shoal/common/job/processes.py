"""Finding and ending a job's processes by the ids that were recorded when they started."""

import contextlib
import functools
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from shoal.common.job.term import Process

_POLL = 0.005
_CLOCK_TOLERANCE = 0.005  # Start times are counted in ticks of 10 ms.


def identify(pid: int) -> Process:
    try:
        return Process(pid, _started_at(psutil.Process(pid)), _machine())
    except psutil.NoSuchProcess:
        return Process(pid, -1.0, _machine())


def is_here(process: Process) -> bool:
    return process.machine == _machine()


def find(process: Process) -> psutil.Process | None:
    if not is_here(process):
        return None
    with contextlib.suppress(psutil.NoSuchProcess):
        found = psutil.Process(process.pid)
        if abs(_started_at(found) - process.started_at) < _CLOCK_TOLERANCE and is_alive(found):
            return found
    return None


def kill_trees(roots: Iterable[Process]) -> list[psutil.Process]:
    doomed = []
    for root in filter(None, map(find, roots)):
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [root, *root.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return doomed


def wait_until_gone(processes: Iterable[psutil.Process], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    for process in processes:
        while is_alive(process):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL)
    return True


@functools.cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:18]
    return f"{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"


def _started_at(process: psutil.Process) -> float:
    # Since boot, so that setting the clock does not change who a process is.
    return process.create_time() - psutil.boot_time()


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended shows as a zombie while its others still run.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
