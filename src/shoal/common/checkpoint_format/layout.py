"""The names of checkpoints and their files.

    checkpoints/step-00000120-call-0-9f2c41/
        model.safetensors         one per tracked module, with its state_dict's keys
        shoal-state.safetensors   every other tensor
        manifest.json             written last; until then, manifest.json.new stands in its place

No checkpoint is ever changed, and two writers never share a name. Training is deterministic, so
even one from a replica that was given up for dead is right, and the furthest is simply the best.
"""

import re
import secrets

FOLDER = "checkpoints"
MANIFEST = "manifest.json"
DRAFT = "manifest.json.new"
PROBE = ".probe"
STATE_FILE = "shoal-state.safetensors"

Position = tuple[int, int]
"""A step and a call."""


def new_name(position: Position) -> str:
    return f"step-{position[0]:08d}-call-{position[1]}-{secrets.token_hex(3)}"


def position(name: str) -> Position | None:
    found = re.fullmatch(r"step-(\d+)-call-(\d+)-[0-9a-f]+", name)
    return (int(found[1]), int(found[2])) if found else None


def without_unfinished(paths: list[str]) -> list[str]:
    """Of an output folder's files, those that are not part of a half-written checkpoint."""
    known = set(paths)

    def is_finished(path: str) -> bool:
        parts = path.split("/")
        inside = parts[0] == FOLDER and len(parts) > 2 and position(parts[1])
        return not inside or f"{FOLDER}/{parts[1]}/{MANIFEST}" in known

    return list(filter(is_finished, paths))
