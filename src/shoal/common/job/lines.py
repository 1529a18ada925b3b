"""Files that grow by lines, and may be far larger than memory."""

import errno
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

_BLOCK = 1 << 18

Opener = Callable[[], BinaryIO]


class Follower:
    """Reads on from where it stopped."""

    def __init__(self, open_file: Opener) -> None:
        self._open = open_file
        self.offset = 0

    def read(self) -> Iterator[bytes]:
        try:
            yield from self._read()
        except OSError as error:  # On NFS, a stale file is opened anew by the next call.
            if not isinstance(error, FileNotFoundError) and error.errno != errno.ESTALE:
                raise

    def _read(self) -> Iterator[bytes]:
        with self._open() as file:
            file.seek(max(self.offset - 1, 0))
            if self.offset and file.read(1) != b"\n":  # It was lost, or cut back.
                self.offset = file.seek(0)
            for raw in file:
                if not raw.endswith(b"\n"):  # Still being written.
                    return
                self.offset += len(raw)
                yield raw[:-1]


def blocks_backwards(file: BinaryIO, end: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Runs of finished lines before `end`, each with its offset, last first."""
    position = file.seek(0, os.SEEK_END) if end is None else end
    carried = b""
    while position:
        size = min(position, _BLOCK)
        position = file.seek(position - size)
        data = file.read(size) + carried
        data = data[: data.rfind(b"\n") + 1]  # The last line may be still being written.
        first = data.find(b"\n") + 1 if position else 0
        carried = data[:first]
        if data[first:]:
            yield position + first, data[first:]


def lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each finished line with its offset, last first."""
    for start, block in blocks_backwards(file):
        offset = start + len(block)
        for raw in block.split(b"\n")[-2::-1]:
            offset -= len(raw) + 1
            yield offset, raw
