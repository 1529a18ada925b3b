"""The checkpoint of another job, from which a new one starts."""

from shoal.common.checkpoint_format import layout
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.job import output
from shoal.errors import UsageError


def locate(path: str) -> tuple[str, str]:
    """Returns an output, and the folder of one of its checkpoints or "" for its newest."""
    location, _, folder = path.rpartition(f"/{layout.FOLDER}/")
    if not layout.Entry.parse(folder):
        location, folder = path.removesuffix(f"/{layout.FOLDER}"), ""
    entries = Catalog(*output.open_filesystem(location)).finished()
    if not any(folder in ("", entry.folder) for entry in entries):
        raise UsageError(
            f"--from: there is no checkpoint at {path}; give a job's output folder, or a path that "
            "`shoal checkpoints` lists"
        )
    return location, folder


def check(path: str, output_dir: str | None) -> None:
    """An output that has checkpoints no longer needs it. Whose they are, a replica checks."""
    if not output_dir or Catalog(*output.open_filesystem(output_dir)).is_empty():
        locate(path)
