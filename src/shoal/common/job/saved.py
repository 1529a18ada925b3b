"""How far the checkpoints in one host's copy of a job's output folder go."""

import contextlib
import re
import socket
from pathlib import Path

import msgspec

from shoal.common.job.term import Saved

ELSEWHERE = "checkpoints/elsewhere.json"

_FINISHED = {
    "checkpoints/step-*/manifest.json": r"checkpoints/step-(\d+)-call-(\d+)-\w+/manifest\.json",
    "horovod-commit-*.pt": r"horovod-commit-(\d+)()\.pt",
}


def furthest_in(folder: Path) -> tuple[int, int] | None:
    positions = []
    for pattern, form in _FINISHED.items():
        with contextlib.suppress(OSError):
            for path in folder.glob(pattern):
                if found := re.fullmatch(form, str(path.relative_to(folder))):
                    positions.append((int(found[1]), int(found[2] or 0)))
    return max(positions, default=None)


def remember(folder: Path, saved: Saved | None) -> None:
    """Leaves word of a checkpoint that this folder lacks, for a later run on it."""
    path = folder / ELSEWHERE
    with contextlib.suppress(OSError):
        if saved is None or saved.position <= (furthest_in(folder) or (-1, -1)):
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_bytes(msgspec.json.encode(saved))
        path.with_suffix(".new").replace(path)


def recall(folder: Path) -> Saved | None:
    known = (
        [Saved(own, socket.gethostname(), is_shared=True)] if (own := furthest_in(folder)) else []
    )
    with contextlib.suppress(OSError, msgspec.DecodeError):
        known.append(msgspec.json.decode((folder / ELSEWHERE).read_bytes(), type=Saved))
    return max(known, key=lambda saved: saved.position, default=None)
