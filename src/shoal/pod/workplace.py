"""What both kinds of pod do first."""

import os
from pathlib import Path

from shoal.control.wire import TOKEN_VARIABLE
from shoal.job.store import fingerprint
from shoal.kubernetes import bundle, names

WORKING_DIR = Path(names.SCRATCH_PATH, "work")


def unpack_files() -> bool:
    """Returns whether any travelled with the job."""
    if has_any := Path(names.BUNDLE_PATH).is_dir():
        bundle.unpack(Path(names.BUNDLE_PATH), WORKING_DIR)
    return has_any


def output_marker(folder: str) -> Path:
    """The launcher makes it, so a worker that finds it has the same folder."""
    return Path(folder, f".shoal-job-{fingerprint(os.environ[TOKEN_VARIABLE])}")
