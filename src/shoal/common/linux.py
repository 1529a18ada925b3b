"""The few facilities of Linux that Shoal uses directly."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import secrets
import signal
import weakref
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""With these, people and schedulers ask a job or a worker to stop between steps."""

LARGEST_KEPT_BLOCK = 32 << 20

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MFD_CLOEXEC = 1


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request took hold.
        os._exit(1)


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, even one that detaches itself."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def keep_freed_memory() -> None:
    """Let malloc reuse freed blocks, instead of returning them and faulting them in again.

    Very large blocks are still returned, as is any free memory beyond 1 GiB.
    """
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not chosen and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds a lock on `path` until its last holder closes it or dies."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def close_with(owner: object, fd: int) -> int:
    """Returns `fd`, which is closed when `owner` is collected.

    A `__del__` would not do: as the interpreter exits, it may find its module's names gone.
    """
    # Not at exit, when daemon threads and other handlers may still use it.
    weakref.finalize(owner, os.close, fd).atexit = False
    return fd


class SegmentName(NamedTuple):
    """How another process of this user, on this host, finds a segment."""

    pid: int
    fd: int
    label: str


class Segment:
    """Shared memory with no file: it goes with its last user, and /dev/shm does not limit it."""

    def __init__(self, size: int) -> None:
        label = f"shoal-{secrets.token_hex(8)}"
        self.name = SegmentName(os.getpid(), close_with(self, create_memfd(label)), label)
        os.ftruncate(self.name.fd, size)
        self.memory = mmap.mmap(self.name.fd, size)


def create_memfd(label: str) -> int:
    """Through libc: a Python that was built for old systems, as conda's is, has no such call."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def map_segment(name: SegmentName) -> mmap.mmap:
    """Raises OSError if the segment is gone, or belongs to another host or container."""
    path = Path(f"/proc/{name.pid}/fd/{name.fd}")
    if name.label not in str(path.readlink()):
        raise FileNotFoundError(name.label)
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def wait_for_wakeup(eventfd: int) -> None:
    os.read(eventfd, 8)  # os.eventfd_read would raise when a signal's handler has run.


def count_oom_kills() -> int:
    """In this process's cgroup, of either version. In a container that is mounted as the root."""
    with contextlib.suppress(OSError):
        own = re.search(
            r"^\d+:(memory|):(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE
        )
        root, file = ("memory", "memory.oom_control") if own and own[1] else ("", "memory.events")
        for inner in (own[2].lstrip("/") if own else "", ""):
            if (path := Path("/sys/fs/cgroup", root, inner, file)).exists():
                found = re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE)
                return int(found[1]) if found else 0
    return 0
