"""How far the checkpoints in one host's copy of a job's output folder go."""

import contextlib
import socket
from pathlib import Path

import msgspec

from shoal.common.checkpoint_format import layout
from shoal.common.job.files import write_whole
from shoal.common.job.term import Saved

ELSEWHERE = "checkpoints/elsewhere.json"


def furthest_in(folder: Path) -> tuple[int, int] | None:
    """In the latest timeline, or else among a Horovod program's commits."""
    with contextlib.suppress(OSError):
        # Listed, and not looked up by name: NFS would remember that a draft had no manifest.
        manifests = (p for p in folder.glob(f"{layout.FOLDER}/*/*") if p.name == layout.MANIFEST)
        if entries := [
            entry for path in manifests if (entry := layout.Entry.parse(path.parent.name))
        ]:
            return max(entries).position
        commits = (layout.commit_number(path.name) for path in folder.iterdir())
        return max(((number, 0) for number in commits if number is not None), default=None)
    return None


def remember(folder: Path, saved: Saved | None) -> None:
    """Leaves word of a checkpoint that this folder lacks, for a later run on it."""
    path = folder / ELSEWHERE
    with contextlib.suppress(OSError):
        if saved is None or saved.position <= (furthest_in(folder) or (-1, -1)):
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, msgspec.json.encode(saved))


def recall(folder: Path) -> Saved | None:
    known = (
        [Saved(own, socket.gethostname(), is_shared=True)] if (own := furthest_in(folder)) else []
    )
    with contextlib.suppress(OSError, msgspec.DecodeError):
        known.append(msgspec.json.decode((folder / ELSEWHERE).read_bytes(), type=Saved))
    return max(known, key=lambda saved: saved.position, default=None)
