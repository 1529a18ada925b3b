"""Refusing, before the first step, an output that could not take a checkpoint."""

import secrets
import shutil

from shoal.common.checkpoint_format import layout
from shoal.errors import ShoalError
from shoal.training.checkpoint.retries import retrying
from shoal.training.checkpoint.store import CheckpointStore

_GIB = 1 << 30


def check_output(store: CheckpointStore, size: int) -> None:
    """`size` is that of a checkpoint."""
    files, path = store.catalog.files, f"{store.catalog.root}/{layout.PROBE}-{secrets.token_hex(3)}"

    def write_and_remove() -> None:
        files.makedirs(store.catalog.root, exist_ok=True)
        with files.open(path, "wb") as file:
            file.write(b"\0")
        files.rm_file(path)

    try:
        retrying(write_and_remove, is_local=store.catalog.is_local)
    except Exception as error:  # Each file system has errors of its own.
        raise ShoalError(
            f"cannot write checkpoints to {store.location}: {error}; mend that, or give another "
            "--output-dir"
        ) from error
    if store.catalog.is_local:  # Others use it too, and its owner can make room.
        if shutil.disk_usage(store.catalog.root).free < size:
            store.catalog.remove_unfinished()
        free, needed, cure = shutil.disk_usage(store.catalog.root).free, size, "make room"
    elif hasattr(files, "free_bytes") and store.is_empty():  # The job's own, which cannot grow.
        needed = size * (store.keep + 1)
        free, cure = files.free_bytes(), "submit the job anew with a larger --storage"
    else:
        return
    if free < needed:
        raise ShoalError(
            f"{store.location} has {free / _GIB:.3g} GiB free, and the job's checkpoints need "
            f"{needed / _GIB:.3g} GiB; {cure}, or give another --output-dir"
        )
