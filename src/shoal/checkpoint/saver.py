"""When checkpoints are due, and writing them while training goes on."""

import dataclasses
import threading
import time
from collections.abc import Callable

from shoal.checkpoint.archive import Archive, Checkpoint
from shoal.checkpoint.layout import Position
from shoal.errors import UsageError
from shoal.state.snapshot import Snapshot
from shoal.units import parse_duration


@dataclasses.dataclass(frozen=True)
class Interval:
    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def parse(cls, every: int | str | None) -> "Interval":
        if every is None:
            return cls()
        if isinstance(every, str) and not every.strip().isdigit():
            return cls(seconds=parse_duration(every))
        if isinstance(every, str) or (type(every) is int and every >= 0):
            return cls(steps=int(every))
        raise UsageError(
            f"checkpoint_every is a number of steps or a duration such as '10m', not {every!r}"
        )


class Saver:
    def __init__(self, archive: Archive, warn: Callable[[str], None]) -> None:
        self.archive = archive
        self.saved: Position | None = (0, 0)
        """The checkpoint that exists or is being written. The start needs none."""
        self.interval = Interval()
        self._warn = warn
        self._copy: Snapshot | None = None
        self._writer: threading.Thread | None = None
        self._idle_since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self.interval.steps:
            return step % self.interval.steps == 0
        if self._writer and self._writer.is_alive():
            return False
        return 0 < self.interval.seconds <= time.monotonic() - self._idle_since

    def freeze(self, checkpoint: Checkpoint) -> Checkpoint:
        """A copy that training cannot change. The next one reuses its memory."""
        self.flush()
        self._copy = checkpoint.snapshot.copy(reusing=self._copy)
        return dataclasses.replace(checkpoint, snapshot=self._copy)

    def save_in_background(self, checkpoint: Checkpoint) -> None:
        frozen = self.freeze(checkpoint)
        self.saved = checkpoint.position
        self._writer = threading.Thread(target=self._write, args=(frozen,), name="shoal-saver")
        self._writer.start()

    def save(self, checkpoint: Checkpoint) -> None:
        self.flush()
        self.saved = checkpoint.position
        self._write(checkpoint)

    def flush(self) -> None:
        if self._writer:
            self._writer.join()

    def _write(self, checkpoint: Checkpoint) -> None:
        try:
            self.archive.save(checkpoint)
        except Exception as error:
            self.saved = None
            self._warn(
                f"warning: the checkpoint of step {checkpoint.progress.step} could not be written "
                f"to {self.archive.location}, where the earlier ones are intact: {error}"
            )
        self._idle_since = time.monotonic()
