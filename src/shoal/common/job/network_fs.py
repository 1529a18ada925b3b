"""What is different about a folder on a network file system."""

import errno
import functools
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
