"""A job's checkpoints, as its user sees them: listing them, and going back to one."""

from msgspec import Struct

from shoal.client.handle import Handle
from shoal.common.checkpoint_format import layout
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.manifest import DamageError
from shoal.common.job import saved
from shoal.errors import ShoalError, UsageError


class CheckpointInfo(Struct):
    step: int
    name: str | None
    path: str
    bytes: int
    """Without the frozen weights, which it shares with the others."""
    timeline: int
    set_aside: bool
    """The job has gone back since, and will not resume from it by itself."""


def list_checkpoints(job: Handle) -> list[CheckpointInfo]:
    """The one that the job would resume from is last."""
    catalog, location = Catalog(*job.open_output()), job.stored_status().output_dir
    entries = catalog.finished()
    return [
        CheckpointInfo(
            entry.position[0],
            entry.name or None,
            f"{location}/{layout.FOLDER}/{entry.folder}",
            sum(catalog.sizes_in(entry.folder).values()),
            entry.timeline,
            entry.timeline < entries[0].timeline,
        )
        for entry in reversed(entries)
    ]


def find_checkpoint(job: str, entries: list[layout.Entry], which: str) -> layout.Entry:
    """`which` is a step or a name, and the latest timeline that has it counts."""
    step = int(which) if which.isdecimal() and len(which) < 19 else None
    found = next((e for e in entries if e.position[0] == step or (e.name or None) == which), None)
    if found is None:
        known = dict.fromkeys(entry.name or str(entry.position[0]) for entry in entries)
        raise UsageError(
            f"job {job} has no checkpoint {which!r}; it has "
            f"{', '.join(list(known)[:12]) or 'none'}. See `shoal checkpoints {job}`"
        )
    return found


def go_back(job: Handle, which: str) -> None:
    """For an ended job."""
    status = job.stored_status()
    if hosts := status.unshared_leaders:
        raise UsageError(
            f"job {job.name} has checkpoints that only {hosts[0]} sees, which cannot be set aside; "
            "download it, and start a new job with --from"
        )
    catalog = Catalog(*job.open_output())
    start = find_checkpoint(job.name, catalog.finished(), which)
    try:
        catalog.begin_timeline(start)
    except DamageError as error:
        raise ShoalError(
            f"checkpoint {start.folder} is damaged: {error}; choose another"
        ) from error
    if saved.ELSEWHERE.rpartition("/")[2] in catalog.names_in(""):
        catalog.files.rm_file(f"{catalog.root}/{saved.ELSEWHERE.rpartition('/')[2]}")
