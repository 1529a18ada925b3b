"""What both kinds of pod do first."""

import os
from pathlib import Path

from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job.store import fingerprint
from shoal.kubernetes import bundle, names

WORKING_DIR = Path(names.SCRATCH_PATH, "work")


def has_files() -> bool:
    """Whether any travelled with the job."""
    return Path(names.BUNDLE_PATH).is_dir()


def unpack_files() -> None:
    WORKING_DIR.mkdir(exist_ok=True)
    if has_files():
        bundle.unpack(Path(names.BUNDLE_PATH), WORKING_DIR)


def output_marker(folder: str) -> Path:
    """The launcher makes it, so a worker that finds it has the same folder."""
    return Path(folder, f".shoal-job-{fingerprint(os.environ[TOKEN_VARIABLE])}")
