"""The serving side: requests, carried out on the job's folder."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path, PurePosixPath

from shoal.kubernetes.fileserver.protocol import (
    BLOCK,
    OUTPUT,
    PAYLOAD,
    Answer,
    Entry,
    FileRequest,
    List,
    Measure,
    Read,
    Write,
)

_ABANDONED_AFTER = 3600


class FileServer:
    """All of `folder` can be read, and only the output and the payload written."""

    def __init__(self, folder: Path, output: Path, capacity: int | None = None) -> None:
        """`capacity` is the size of a volume that may be a mere folder on a larger disk."""
        self._folder, self._output, self._drafts = folder, output, folder / "drafts"
        self._capacity = capacity

    def answer(self, request: FileRequest) -> Answer:
        try:
            if isinstance(request, Measure):
                return Answer(free=self._free_bytes())
            path = self._locate(request.path, is_change=not isinstance(request, List | Read))
            if isinstance(request, List):
                return Answer(entries=_list(path, request.path))
            if isinstance(request, Read):
                with path.open("rb") as file:
                    file.seek(request.offset)
                    return Answer(data=file.read(min(request.size, BLOCK)))
            if isinstance(request, Write):
                self._write(path, request)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            if isinstance(request, Write):  # On a full disk, the next try needs the room.
                with contextlib.suppress(OSError):
                    (self._drafts / str(request.draft)).unlink()
            return Answer(error.errno or errno.EIO)
        return Answer()

    def _free_bytes(self) -> int:
        free = shutil.disk_usage(self._folder).free
        if self._capacity is None:
            return free
        used = 0
        for folder, _, files in os.walk(self._folder):
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    used += Path(folder, name).stat().st_size
        return max(min(free, self._capacity - used), 0)

    def _locate(self, text: str, *, is_change: bool) -> Path:
        first, *rest = PurePosixPath(text.lstrip("/")).parts or ("",)
        if ".." in (first, *rest) or (is_change and first not in (OUTPUT, PAYLOAD)):
            raise PermissionError(errno.EACCES, text)
        return (self._output if first == OUTPUT else self._folder / first).joinpath(*rest)

    def _write(self, path: Path, request: Write) -> None:
        draft = self._drafts / str(request.draft)
        is_repeated = request.is_last and request.offset and not draft.exists() and path.exists()
        if is_repeated and path.stat().st_size == request.offset + len(request.data):
            return  # Only the answer was lost.
        if request.offset == 0:
            self._sweep()
        # A draft that was lost with an earlier launcher is not found here, and the write fails.
        with draft.open("r+b" if request.offset else "wb") as file:
            file.seek(request.offset)
            file.write(request.data)
            if request.is_last:
                file.flush()
                os.fsync(file.fileno())
        if request.is_last:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, path)

    def _sweep(self) -> None:
        self._drafts.mkdir(exist_ok=True)
        for draft in self._drafts.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                    draft.unlink()


def _list(path: Path, name: str) -> tuple[Entry, ...]:
    if not path.is_dir():
        return (Entry(name, path.stat().st_size, is_folder=False),)
    entries = []
    for child in path.iterdir():
        with contextlib.suppress(FileNotFoundError):
            entries.append(Entry(f"{name}/{child.name}", child.stat().st_size, child.is_dir()))
    return tuple(entries)
