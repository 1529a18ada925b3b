"""Files that grow by lines, and may be far larger than memory."""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

_BLOCK = 1 << 16

Opener = Callable[[], BinaryIO]


class Follower:
    """Reads on from where it stopped."""

    def __init__(self, open_file: Opener) -> None:
        self._open = open_file
        self.offset = 0

    def read(self) -> Iterator[bytes]:
        try:
            file = self._open()
        except FileNotFoundError:
            return
        with file:
            if file.seek(0, os.SEEK_END) < self.offset:  # It was lost, or cut back.
                self.offset = 0
            file.seek(self.offset)
            for raw in file:
                if not raw.endswith(b"\n"):  # Still being written.
                    return
                self.offset += len(raw)
                yield raw[:-1]


def lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each finished line with its offset, last first."""
    position = file.seek(0, os.SEEK_END)
    carried = b""
    unfinished = True
    while position:
        size = min(position, _BLOCK)
        position = file.seek(position - size)
        block = file.read(size) + carried
        end = position + len(block)
        lines = block.split(b"\n")
        carried = lines.pop(0) if position else b""
        for raw in reversed(lines):
            end -= len(raw)
            if not unfinished:
                yield end, raw
            unfinished = False
            end -= 1
