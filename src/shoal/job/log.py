"""A job's log: one file for all instances, each line tagged with its source."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

Stream = Literal["out", "err"]
LAUNCHER = "launcher"
_BLOCK = 1 << 16


class Line(NamedTuple):
    instance: str
    """"launcher" or "worker-<i>"."""
    stream: str
    text: str


def append(path: Path, lines: Iterable[Line]) -> None:
    tagged = "".join(
        f"{line.instance} {line.stream} {text}\n"
        for line in lines
        for text in line.text.split("\n")
    )
    with path.open("ab") as file:
        file.write(tagged.encode(errors="replace"))


def with_rank(text: str, rank: int, stream: Stream, *, is_timed: bool) -> str:
    """Each line as horovodrun shows it."""
    prefix = f"{time.asctime() if is_timed else ''}[{rank}]<std{stream}>:"
    return "\n".join(prefix + line for line in text.split("\n"))


def split_rank(line: str) -> tuple[int, str] | None:
    """The reverse of `with_rank`."""
    found = re.match(r"[^[]*\[(\d+)\]<std(?:out|err)>:", line)
    return (int(found[1]), line[found.end() :]) if found else None


class LogReader:
    """Reads on from where it stopped, so that it can follow a growing log."""

    def __init__(self, open_log: Callable[[], BinaryIO], instance: str | None = None) -> None:
        self._open = open_log
        self._prefix = f"{instance} ".encode() if instance else b""
        self._offset = 0

    def keep_last(self, count: int) -> None:
        """Skip all but the last `count` lines, reading no more of the file than they take."""
        with contextlib.suppress(FileNotFoundError), self._open() as file:
            for start, raw in _lines_backwards(file):
                if count == 0:
                    self._offset = start + len(raw) + 1
                    return
                count -= raw.startswith(self._prefix)

    def read(self) -> Iterator[Line]:
        try:
            file = self._open()
        except FileNotFoundError:
            return
        with file:
            if file.seek(0, os.SEEK_END) < self._offset:  # It was lost, and has begun again.
                self._offset = 0
            file.seek(self._offset)
            for raw in file:
                if not raw.endswith(b"\n"):  # Still being written.
                    return
                self._offset += len(raw)
                fields = raw[:-1].decode(errors="replace").split(" ", 2)
                if raw.startswith(self._prefix) and len(fields) == len(Line._fields):
                    yield Line(*fields)


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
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
