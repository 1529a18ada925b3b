"""A job's log: one file for all instances, each line tagged with its source."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from shoal.job.lines import Follower, Opener, lines_backwards

Stream = Literal["out", "err"]
LAUNCHER = "launcher"


class Line(NamedTuple):
    instance: str
    """"launcher" or "worker-<i>"."""
    stream: str
    text: str

    def show(self, *, is_tagged: bool = True) -> str:
        return f"[{self.instance}] {self.text}" if is_tagged else self.text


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

    def __init__(self, open_log: Opener, instance: str | None = None) -> None:
        self._open, self._follower = open_log, Follower(open_log)
        self._prefix = f"{instance} ".encode() if instance else b""

    def keep_last(self, count: int) -> None:
        """Skip all but the last `count` lines, reading no more of the file than they take."""
        with contextlib.suppress(FileNotFoundError), self._open() as file:
            for start, raw in lines_backwards(file):
                if count == 0:
                    self._follower.offset = start + len(raw) + 1
                    return
                count -= raw.startswith(self._prefix)

    def read(self) -> Iterator[Line]:
        for raw in self._follower.read():
            fields = raw.decode(errors="replace").split(" ", 2)
            if raw.startswith(self._prefix) and len(fields) == len(Line._fields):
                yield Line(*fields)
