"""What is different about a folder on a network file system."""

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

_KINDS = ("nfs", "lustre", "gpfs", "ceph", "beegfs", "cifs", "smb", "panfs", "wekafs", "fuse.")
_OPENINGS = 5


@functools.cache
def holds(path: Path) -> bool:
    real = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Of two at one point, such as autofs and what it has mounted, the later one counts.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_KINDS)


def reopening(read: Callable[[], T]) -> T:
    """On NFS, a file that another host replaces goes stale under its reader. Its name does not."""
    for _ in range(_OPENINGS - 1):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def read_bytes(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return reopening(path.read_bytes)
    _forget_misses(path)
    return reopening(path.read_bytes)


def is_dir(path: Path) -> bool:
    if path.is_dir():
        return True
    _forget_misses(path)
    return path.is_dir()


def remove_tree(path: Path) -> None:
    """On NFS, a file that is open on this host only gets a hidden name until it is closed. The
    folders above such a file stay."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EBUSY, errno.ENOTEMPTY):
            raise


def _forget_misses(path: Path) -> None:
    """An NFS client remembers for up to a minute that a name was missing, unless its folder is
    opened."""
    for folder in reversed(path.parents):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
