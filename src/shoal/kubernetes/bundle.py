"""Local files that travel with a job: a tar archive, cut into Secrets, since a script or a
notebook's variables may hold a credential."""

import io
import os
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from shoal.common.archive import add_file, extract
from shoal.common.job import payload
from shoal.errors import UsageError
from shoal.kubernetes.names import fixture_name

MAX_SIZE = 16 << 20
"""Of the files. A function or model that is larger than this is uploaded to the launcher."""
MAX_FILES = 5000

_PART_SIZE = 700_000  # In base64 it still fits the 1 MiB of an object.
_LEFT_BEHIND = ("__pycache__", "node_modules", "shoal-output")


def pack(paths: Mapping[str, str], function: bytes = b"") -> list[bytes]:
    """`paths` gives each file or folder on this machine by its place in the working folder."""
    packed, size = io.BytesIO(), 0
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        if function:
            entry = tarfile.TarInfo(payload.FILE)
            entry.size = len(function)
            archive.addfile(entry, io.BytesIO(function))
        files = (found for place, path in paths.items() for found in _walk(Path(path), Path(place)))
        for count, (path, place) in enumerate(files, start=1):
            if (size := size + path.stat().st_size) > MAX_SIZE or count > MAX_FILES:
                raise UsageError(
                    f"the files to send are over the limit of {MAX_SIZE >> 20} MiB or {MAX_FILES} "
                    f"files, at {place}; put data on a volume, or in the image"
                )
            add_file(archive, path, place)
    data = packed.getvalue() if paths or function else b""
    return [data[start : start + _PART_SIZE] for start in range(0, len(data), _PART_SIZE)]


def part_names(job: str, parts: list[bytes]) -> list[str]:
    return [f"{fixture_name(job)}.files-{number}" for number in range(len(parts))]


def contents(job: str, parts: list[bytes]) -> dict[str, dict[str, bytes]]:
    """Of each Secret, by its name."""
    names = part_names(job, parts)
    return {names[number]: {f"part-{number:03d}": part} for number, part in enumerate(parts)}


def unpack(source: Path, target: Path) -> None:
    data = b"".join(part.read_bytes() for part in sorted(source.glob("part-*")))
    extract(io.BytesIO(data), target)


def _walk(path: Path, place: Path) -> Iterator[tuple[Path, Path]]:
    if path.is_file():
        yield path, place
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if _travels(Path(folder, name)))
        for file in sorted(Path(folder, name) for name in names):
            if _travels(file) and file.is_file():
                yield file, place / file.relative_to(path)


def _travels(path: Path) -> bool:
    """Hidden files are where secrets and histories are."""
    is_environment = (path / "pyvenv.cfg").exists()
    return not (path.name.startswith(".") or path.name in _LEFT_BEHIND or is_environment)
