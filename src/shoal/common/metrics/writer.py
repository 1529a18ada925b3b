"""A job's metrics files. Writers take turns, and each learns from the file where it stands."""

import contextlib
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from shoal.common.control.messages import Metrics, Rewind
from shoal.common.job import output
from shoal.common.job.lines import lines_backwards
from shoal.common.metrics import tensorboard

FILE = "metrics.jsonl"
FILES = (FILE, tensorboard.FILE)


class MetricsWriter:
    """`folder` is local. If the job's output is at a `url`, earlier metrics are fetched from it."""

    def __init__(self, folder: Path, url: str | None = None) -> None:
        self._folder, self._url = folder, url
        self._size = -1
        self._step = -1
        self._logged: set[frozenset[str]] = set()
        """The names in each line of that step."""

    def take(self, entry: Metrics | Rewind) -> None:
        """Raises OSError."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._url and not (self._folder / FILE).exists():
            self._fetch(self._url)
        if isinstance(entry, Rewind):
            self._rewind(entry.step)
            return
        values = msgspec.json.decode(entry.line)
        with (self._folder / FILE).open("a+b") as file:
            if file.tell() != self._size:
                self._find_the_end(file)
            step, names = values["step"], frozenset(values)
            may_be_known = entry.is_repeat and step == self._step
            twins = (old for old in self._logged if old == names or entry.known_by in old)
            if step < self._step or (may_be_known and any(twins)):
                return
            if step > self._step:
                self._step, self._logged = step, set()
            self._logged.add(names)
            file.write(entry.line + b"\n")
            self._size = file.tell()
        self._add_event(tensorboard.scalars(step, values))

    def _fetch(self, url: str) -> None:
        """Nothing is written until this has worked, or an upload would replace what is there."""
        filesystem, root = output.open_filesystem(url)
        for name in reversed(FILES):
            try:
                data = filesystem.cat_file(f"{root}/{name}")
            except FileNotFoundError:
                continue
            except Exception as error:  # Each file system has errors of its own.
                raise OSError(f"cannot read {url}: {error}") from error
            (self._folder / name).write_bytes(data)

    def _rewind(self, step: int) -> None:
        with contextlib.suppress(FileNotFoundError), (self._folder / FILE).open("r+b") as file:
            lines = (
                (start + len(raw) + 1, _read(raw)["step"]) for start, raw in lines_backwards(file)
            )
            file.truncate(next((end for end, logged in lines if 0 <= logged < step), 0))
            self._size = -1
            self._add_event(tensorboard.restart(step))

    def _find_the_end(self, file: BinaryIO) -> None:
        self._step, self._logged, end = -1, set(), 0
        for start, raw in lines_backwards(file):
            end, values = max(end, start + len(raw) + 1), _read(raw)
            if values["step"] < self._step:
                break
            self._step = values["step"]
            self._logged.add(frozenset(values))
        file.truncate(end)  # A kill may have cut a line short.
        self._size = file.seek(end)

    def _add_event(self, data: bytes) -> None:
        with (self._folder / tensorboard.FILE).open("ab") as file:
            file.write(data if file.tell() else tensorboard.opening() + data)


def _read(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(msgspec.DecodeError):
        if isinstance((values := msgspec.json.decode(line, type=dict)).get("step"), int):
            return dict(values)
    return {"step": -1}
