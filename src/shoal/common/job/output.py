"""A job's output folder, which one job at a time may write to."""

import errno
import hashlib
import os
from pathlib import Path
from typing import Any

from shoal.common.job import network_fs, s3
from shoal.common.job.store import home
from shoal.common.linux import try_lock
from shoal.errors import UsageError, missing_extra

SCHEME = "shoal"
"""That of the files which a launcher pod serves."""


def is_url(output_dir: str) -> bool:
    return "://" in output_dir


def normalize(output_dir: str) -> str:
    output_dir = output_dir.removeprefix("file://")
    if is_url(output_dir):
        return output_dir.rstrip("/")
    return str(Path(output_dir).expanduser().resolve())


class InUseError(UsageError):
    def __init__(self, output_dir: str, owner: str) -> None:
        super().__init__(
            f"{owner or 'another job'} is writing to {output_dir}; "
            "stop it first, or choose another --output-dir (SHOAL_OUTPUT_DIR, outside a Shoal job)"
        )
        self.owner = owner


def claim(output_dir: str, owner: str) -> int | None:
    """Lock the folder for as long as the returned descriptor is open.

    Object stores have no locks, so a URL is guarded only among the jobs of one SHOAL_HOME.
    None means a file system without locks, which is no reason to refuse a job.
    """
    path = _lock_file(output_dir)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = try_lock(path)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            path.write_text(owner)
            return None
        raise UsageError(f"cannot use the output folder {output_dir}: {error.strerror}") from error
    if lock is None:
        raise InUseError(output_dir, path.read_text())
    os.ftruncate(lock, 0)
    os.write(lock, owner.encode())
    return lock


def is_shared(output_dir: str, owner: str) -> bool:
    """Whether this host sees the folder that `owner` claimed, and not another of that name."""
    try:
        return is_url(output_dir) or network_fs.read_bytes(_lock_file(output_dir)) == owner.encode()
    except OSError:
        return False


def _lock_file(output_dir: str) -> Path:
    if is_url(output_dir):
        return home() / "locks" / hashlib.sha256(output_dir.encode()).hexdigest()
    return Path(output_dir) / ".shoal-lock"


def open_filesystem(output_dir: str) -> tuple[Any, str]:
    """The fsspec file system that holds the folder, and the folder's path in it."""
    import fsspec  # Slow to import, and most commands do without.

    fsspec.register_implementation(
        SCHEME, "shoal.kubernetes.fileserver.filesystem.LauncherFileSystem", clobber=True
    )
    try:
        # Listings are not cached, since other processes write here too.
        filesystem, root = fsspec.url_to_fs(output_dir, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and output_dir.startswith("s3://"):
            raise missing_extra("s3", "an s3:// folder") from error
        raise UsageError(f"cannot open {output_dir}: {error}") from error
    return s3.within_a_prefix(filesystem) if "s3" in filesystem.protocol else filesystem, root
