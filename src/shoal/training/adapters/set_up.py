"""Set-up that one process does for the others. Replicas start at any time, so there can be no
barrier before it. Locks in the job's output folder stand in for one."""

import contextlib
import fcntl
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from shoal.training.run import Run

_held: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def taking_turns(run: Run) -> Iterator[None]:
    """The first to come fills a cache, and the others find it."""
    with FileLock(_folder(run) / "turn", is_singleton=True):
        yield


def once(run: Run, name: str, work: Callable[[], object], *, per_host: bool) -> None:
    """Does the work unless a process that is still alive has done it, and may be reading its
    files. So a job that is resumed does it again."""
    path = _folder(run) / (f"{name}-{socket.gethostname()}" if per_host else name)
    with taking_turns(run), contextlib.ExitStack() as unless_done:
        file = unless_done.enter_context(path.open("a+"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        else:
            work()
        fcntl.flock(file, fcntl.LOCK_SH)
        _held.append(unless_done.pop_all())


def _folder(run: Run) -> Path:
    (folder := run.output_dir / ".locks").mkdir(exist_ok=True)
    return folder
