"""A job's log: the lines of all instances, each tagged with its source, in numbered files."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from shoal.common.job.lines import Follower, blocks_backwards, lines_backwards

Stream = Literal["out", "err"]
LAUNCHER = "launcher"
FOLDER = "log"
FILE_SIZE = 128 << 20
KEPT_FILES = 9
"""So the last GiB is always there."""

_SEARCHED_AT_ONCE = 64 << 20
_COST_OF_A_CLOSE_LOOK = 16
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])?")
"""A terminal's control sequence. The page's ansi.js has the same pattern."""
_newest: dict[Path, int] = {}


class Line(NamedTuple):
    instance: str
    """"launcher" or "worker-<i>"."""
    stream: str
    text: str

    def show(self, *, is_tagged: bool = True) -> str:
        return f"[{self.instance}] {self.text}" if is_tagged else self.text

    def holds(self, text: str) -> bool:
        """As it is shown: with its tag, without its colours. ASCII letters match in any case."""
        return text.encode().lower() in _plain(self.show().encode())


def _plain(raw: bytes) -> bytes:
    return (_ESCAPE.sub(b"", raw) if b"\x1b" in raw else raw).lower()


def append(folder: Path, lines: Iterable[Line]) -> None:
    """Several processes may, so no file is ever renamed: a full one is followed by the next."""
    tagged = "".join(
        f"{line.instance} {line.stream} {text}\n"
        for line in lines
        for text in line.text.split("\n")
    )
    with _open_the_newest(folder) as file:
        file.write(tagged.encode(errors="replace"))


def _open_the_newest(folder: Path) -> BinaryIO:
    with contextlib.suppress(KeyError, FileNotFoundError):
        if (path := folder / str(_newest[folder])).stat().st_size < FILE_SIZE:
            return path.open("ab")
    folder.mkdir(exist_ok=True)
    numbers = _numbers(path.name for path in folder.iterdir())
    number = max(numbers, default=0)
    number += bool(numbers) and (folder / str(number)).stat().st_size >= FILE_SIZE
    for old in numbers:
        if old <= number - KEPT_FILES:
            (folder / str(old)).unlink(missing_ok=True)
    _newest[folder] = number
    return (folder / str(number)).open("ab")


def _numbers(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in names if name.isdecimal())


def with_rank(text: str, rank: int, stream: Stream, *, is_timed: bool) -> str:
    """Each line as horovodrun shows it."""
    prefix = f"{time.asctime() if is_timed else ''}[{rank}]<std{stream}>:"
    return "\n".join(prefix + line for line in text.split("\n"))


def split_rank(line: str) -> tuple[int, str] | None:
    """The reverse of `with_rank`."""
    found = re.match(r"[^[]*\[(\d+)\]<std(?:out|err)>:", line)
    return (int(found[1]), line[found.end() :]) if found else None


Cursor = tuple[int, int]
"""A file's number, and an offset in it."""


@dataclass
class Found:
    lines: list[Line] = field(default_factory=list)
    ends: list[Cursor] = field(default_factory=list)
    """Where each line ends. A pod's log has no cursors."""
    earlier: Cursor | None = None
    """Where to search on from, unless the search came to its end."""
    later: Cursor | None = None
    """Where the search began, and so the `after` of one for newer lines."""
    adjoins: bool = False
    """The search came to `after`, so that no line between the two is missing."""


class LogReader:
    """Reads on from where it stopped, so that it can follow a growing log."""

    def __init__(
        self,
        list_files: Callable[[], Iterable[str]],
        open_file: Callable[[str], BinaryIO],
        instance: str | None = None,
    ) -> None:
        self._list, self._open = list_files, open_file
        self._prefix = f"{instance} ".encode() if instance else b""
        self._number = 0
        self._follower = Follower(lambda: self._open(str(self._number)))

    @classmethod
    def of(cls, folder: Path, instance: str | None = None) -> "LogReader":
        return cls(
            lambda: [path.name for path in folder.iterdir()],
            lambda name: (folder / name).open("rb"),
            instance,
        )

    def keep_last(self, count: int) -> None:
        """Skip all but the last `count` lines, reading no more of the files than they take."""
        for number in reversed(self._files()):
            with contextlib.suppress(FileNotFoundError), self._open(str(number)) as file:
                for start, raw in lines_backwards(file):
                    if count == 0:
                        self._number, self._follower.offset = number, start + len(raw) + 1
                        return
                    count -= raw.startswith(self._prefix)

    def read(self) -> Iterator[Line]:
        numbers = self._files()
        # With none as new as the last that was read, the log was lost and has begun again.
        for number in [n for n in numbers if n >= self._number] or numbers:
            if number != self._number:
                self._number, self._follower.offset = number, 0
            yield from filter(None, map(self._parse, self._follower.read()))

    def search(
        self, text: str, limit: int, before: Cursor | None = None, after: Cursor | None = None
    ) -> Found:
        """The last lines that hold `text`. It returns soon, even with fewer than `limit` so far."""
        # A stored line has no brackets round its tag, but it does have each piece between them.
        pieces = re.split(rb"\[|\] ?", text.encode().lower())
        found, searched = Found(), 0
        for number, start, block in self._blocks_backwards(before):
            end, plain = start + len(block), _plain(block)
            found.later = found.later or (number, end)
            if after and found.later < after:  # The log was lost, and has begun again.
                after = None
            may_hold = all(piece in plain for piece in pieces)
            for raw in block.split(b"\n")[-2::-1] if may_hold else ():
                if after and (number, end) <= after:
                    break
                if len(found.lines) == limit:
                    found.earlier = number, end
                    return found
                if (line := self._parse(raw)) and line.holds(text):
                    found.lines.insert(0, line)
                    found.ends.insert(0, (number, end))
                end -= len(raw) + 1
            if after and (number, start) <= after:
                found.adjoins = True
                break
            searched += len(block) * (_COST_OF_A_CLOSE_LOOK if may_hold else 1)
            if searched > _SEARCHED_AT_ONCE:
                found.earlier = number, start
                break
        return found

    def skip(self, cursor: Cursor, count: int) -> Cursor:
        """Where the line ends that is `count` lines on, or the last one."""
        self._number, self._follower.offset = cursor
        for _ in itertools.islice(self.read(), count):
            pass
        return self._number, self._follower.offset

    def _blocks_backwards(self, before: Cursor | None) -> Iterator[tuple[int, int, bytes]]:
        for number in reversed([n for n in self._files() if not before or n <= before[0]]):
            end = before[1] if before and number == before[0] else None
            with contextlib.suppress(FileNotFoundError), self._open(str(number)) as file:
                for start, block in blocks_backwards(file, end):
                    yield number, start, block

    def _files(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return _numbers(self._list())
        return []

    def _parse(self, raw: bytes) -> Line | None:
        fields = raw.decode(errors="replace").split(" ", 2)
        is_wanted = raw.startswith(self._prefix) and len(fields) == len(Line._fields)
        return Line(*fields) if is_wanted else None
