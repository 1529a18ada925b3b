"""Small files that others may read at any moment."""

from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new. It is for one writer at a time."""
    draft = path.with_suffix(".new")
    draft.write_bytes(data)
    draft.replace(path)
