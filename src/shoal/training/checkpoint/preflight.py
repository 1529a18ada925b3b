"""Refusing, before the first step, an output that could not take a checkpoint."""

import secrets
import shutil

from fsspec.implementations.local import LocalFileSystem

from shoal.common.checkpoint_format import layout
from shoal.errors import ShoalError
from shoal.training.checkpoint.retries import retrying
from shoal.training.checkpoint.store import KEPT, CheckpointStore

_GIB = 1 << 30


def check_output(store: CheckpointStore, size: int) -> None:
    """`size` is that of a checkpoint."""
    files, path = store.files, f"{store.root}/{layout.PROBE}-{secrets.token_hex(3)}"

    def write_and_remove() -> None:
        files.makedirs(store.root, exist_ok=True)
        with files.open(path, "wb") as file:
            file.write(b"\0")
        files.rm_file(path)

    try:
        retrying(write_and_remove, is_local=isinstance(files, LocalFileSystem))
    except Exception as error:  # Each file system has errors of its own.
        raise ShoalError(
            f"cannot write checkpoints to {store.location}: {error}; mend that, or give another "
            "--output-dir"
        ) from error
    if isinstance(files, LocalFileSystem):  # Others use it too, and its owner can make room.
        free, needed, cure = shutil.disk_usage(store.root).free, size, "make room"
    elif hasattr(files, "free_bytes") and store.is_empty():  # The job's own, which cannot grow.
        needed = size * (KEPT + 1)
        free, cure = files.free_bytes(), "submit the job anew with a larger --storage"
    else:
        return
    if free < needed:
        raise ShoalError(
            f"{store.location} has {free / _GIB:.3g} GiB free, and the job's checkpoints need "
            f"{needed / _GIB:.3g} GiB; {cure}, or give another --output-dir"
        )
