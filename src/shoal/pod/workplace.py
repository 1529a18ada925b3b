"""What both kinds of pod do first."""

from pathlib import Path

from shoal.kubernetes import bundle, names

WORKING_DIR = Path(names.SCRATCH_PATH, "work")


def unpack_files() -> bool:
    """Returns whether any travelled with the job."""
    if has_any := Path(names.BUNDLE_PATH).is_dir():
        bundle.unpack(Path(names.BUNDLE_PATH), WORKING_DIR)
    return has_any
