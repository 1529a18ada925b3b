"""The names of checkpoints and their files.

    checkpoints/step-00000120-call-0-9f2c41[-timeline-1][-as-best]/
        model.safetensors         one per tracked module, with its state_dict's keys
        shoal-state.safetensors   every other tensor
        manifest.json             written last; until then, manifest.json.new stands in its place
    checkpoints/frozen/CHECKSUM.safetensors     a module's frozen weights, which checkpoints share

A replica of several processes writes each of those files in parts, and at once:

        model.shard-0.safetensors, ...    each process's rows of the tensors that are sharded
        model.replicated.safetensors      the other tensors

No checkpoint is ever changed, and two writers never share a name. Within a timeline, even one from
a replica that was given up for dead is right, so the furthest is simply the best. A job that is
taken back begins a new timeline, which outranks whatever is still written to the old one.
"""

import re
import secrets
from typing import NamedTuple

from shoal.errors import UsageError

FOLDER = "checkpoints"
FROZEN = "frozen"
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
PROBE = ".probe"
STATE_FILE = "shoal-state.safetensors"
HOROVOD_COMMIT = "horovod-commit-"
"""Of the files in which an elastic Horovod program keeps its state, beside that folder."""
START_VARIABLE = "SHOAL_START_FROM"
STOP_VARIABLE = "SHOAL_STOP_AT"

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"
_FOLDER = re.compile(rf"step-(\d+)-call-(\d+)-[0-9a-f]+(?:-timeline-(\d+))?(?:-as-({_NAME}))?")

Position = tuple[int, int]
"""A step and a call."""


class Entry(NamedTuple):
    """What a checkpoint's folder says of it. The greatest is the one to resume from."""

    timeline: int
    position: Position
    name: str
    folder: str

    @classmethod
    def new(cls, timeline: int, position: Position, name: str = "") -> "Entry":
        folder = f"step-{position[0]:08d}-call-{position[1]}-{secrets.token_hex(3)}"
        folder += f"-timeline-{timeline}" if timeline else ""
        return cls(timeline, position, name, f"{folder}-as-{name}" if name else folder)

    @classmethod
    def parse(cls, folder: str) -> "Entry | None":
        if (found := _FOLDER.fullmatch(folder)) is None:
            return None
        return cls(int(found[3] or 0), (int(found[1]), int(found[2])), found[4] or "", folder)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UsageError(
            f"{name!r} cannot name a checkpoint; use up to 64 letters, digits, '_', '.' and '-', "
            "with a letter first"
        )


def commit_number(path: str) -> int | None:
    """None unless it is a Horovod program's commit."""
    found = re.fullmatch(rf"(?:.*/)?{HOROVOD_COMMIT}(\d+)\.pt", path)
    return int(found[1]) if found else None


def frozen_file(checksum: str) -> str:
    """Relative to the folder of all checkpoints."""
    return f"{FROZEN}/{checksum}.safetensors"


def part_of(file: str, shard: int | None) -> str:
    """The name of one process's part of a file, or with None that of the replicated part."""
    kind = "replicated" if shard is None else f"shard-{shard}"
    return f"{file.removesuffix('.safetensors')}.{kind}.safetensors"


def without_unfinished(paths: list[str]) -> list[str]:
    """Of an output folder's files, those that are not part of a half-written checkpoint."""
    known = set(paths)

    def is_finished(path: str) -> bool:
        parts = path.split("/")
        inside = parts[0] == FOLDER and len(parts) > 2 and Entry.parse(parts[1])
        return not inside or f"{FOLDER}/{parts[1]}/{MANIFEST}" in known

    return list(filter(is_finished, paths))
