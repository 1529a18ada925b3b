"""When checkpoints are due, and writing them while training goes on."""

import dataclasses
import threading
import time
from collections.abc import Callable

from shoal.checkpoint.archive import Archive, Checkpoint
from shoal.checkpoint.layout import Position
from shoal.errors import UsageError
from shoal.state.snapshot import Outline, Snapshot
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

    def wants_room(self, step: int) -> bool:
        """Whether the first checkpoint is at least half way due."""
        if self._writer:
            return False
        if self.interval.steps:
            return 2 * (step % self.interval.steps) >= self.interval.steps
        return 0 < self.interval.seconds <= 2 * (time.monotonic() - self._idle_since)

    def reserve_room(self, outline: Outline) -> None:
        """Filling new memory takes several times as long as copying into memory in use."""

        def reserve() -> None:
            self._copy = Snapshot(outline, [spec.allocate().zero_() for spec in outline.specs])

        self._start(reserve)

    def save_in_background(self, checkpoint: Checkpoint) -> None:
        self.flush()
        self._copy = checkpoint.snapshot.copy(reusing=self._copy)
        frozen = dataclasses.replace(checkpoint, snapshot=self._copy)
        self.saved = checkpoint.position
        self._start(lambda: self._write(frozen))

    def save(self, checkpoint: Checkpoint) -> None:
        self.flush()
        self.saved = checkpoint.position
        self._write(checkpoint)

    def flush(self) -> None:
        if self._writer:
            self._writer.join()

    def _start(self, work: Callable[[], None]) -> None:
        self._writer = threading.Thread(target=work, name="shoal-saver")
        self._writer.start()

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
