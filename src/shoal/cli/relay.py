"""Passing a job's log on to this terminal, as it grows."""

import sys
from pathlib import Path

from shoal.client.handle import Lines
from shoal.client.progress import say
from shoal.common.job import log
from shoal.common.job.status import State
from shoal.errors import UsageError


class Relay:
    """Standard output stays as it is, for a pipe. `rank_folder` gets each rank's lines."""

    def __init__(
        self,
        job: str,
        reader: Lines,
        rank_folder: str | None,
        *,
        is_verbatim: bool,
        streams: tuple[log.Stream, ...] = ("out", "err"),
        shows_launcher: bool = True,
    ) -> None:
        self._reader = reader
        self._is_verbatim, self._streams = is_verbatim, streams
        self._shows_launcher = shows_launcher
        self._rank_folder = Path(rank_folder) if rank_folder else None
        self._written: set[Path] = set()
        # The line that tells how the job ended is held back, to be said after the traceback.
        self._last_lines = tuple(f"job {job} {s.lower()}" for s in State if not s.is_active)
        self._is_over = False
        try:
            if self._rank_folder:
                self._rank_folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use the folder {rank_folder}: {error.strerror}") from error

    def pass_on(self) -> None:
        for line in self._reader.read():
            is_launchers = line.instance == log.LAUNCHER
            if self._rank_folder and not is_launchers and (found := log.split_rank(line.text)):
                self._file(self._rank_folder / f"rank.{found[0]}" / f"std{line.stream}", found[1])
            if line.stream not in self._streams or (is_launchers and not self._shows_launcher):
                continue
            if line.stream == "out":
                print(line.text, flush=True)
            elif not is_launchers:
                print(
                    line.text if self._is_verbatim else f"[{line.instance}] {line.text}",
                    file=sys.stderr,
                )
            else:
                self._is_over |= line.text.startswith(self._last_lines)
                if not self._is_over:
                    say(line.text.removeprefix("shoal: "))

    def _file(self, path: Path, text: str) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("a" if path in self._written else "w", encoding="utf-8") as file:
            file.write(f"{text}\n")
        self._written.add(path)
