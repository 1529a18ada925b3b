"""Files on their way to another machine, as a tar stream.

It holds plain files only, so that no link can lead a later file out of its folder. That also spares
tarfile's extraction filters, which Debian 12's Python lacks.
"""

import os
import secrets
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from shoal.errors import ShoalError


def add_file(archive: tarfile.TarFile, path: Path, place: Path) -> None:
    """A link gives its target's contents."""
    with path.open("rb") as file:
        found, member = os.fstat(file.fileno()), tarfile.TarInfo(str(place))
        member.size, member.mode, member.mtime = found.st_size, found.st_mode, int(found.st_mtime)
        archive.addfile(member, file)


def extract(
    stream: IO[bytes], target: Path, is_wanted: Callable[[Path], bool] = lambda _: True
) -> None:
    """Each file appears whole or not at all. `is_wanted` is given its place under `target`."""
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            place = Path(member.name)
            if not member.isfile() or place.is_absolute() or ".." in place.parts:
                raise ShoalError(f"{member.name!r} is not a plain file within {target}")
            if is_wanted(place) and (contents := archive.extractfile(member)):
                _write(contents, member, target / place)


def _write(contents: IO[bytes], member: tarfile.TarInfo, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".shoal-{secrets.token_hex(8)}")
    try:
        draft.touch(member.mode & 0o755 | 0o600)
        with draft.open("wb") as file:
            shutil.copyfileobj(contents, file)
        os.utime(draft, (member.mtime, member.mtime))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
