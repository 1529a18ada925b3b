"""When checkpoints are due, and writing them while training goes on."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Protocol

from shoal.common.checkpoint_format.layout import Position
from shoal.common.units import parse_duration
from shoal.errors import ShardLostError, UsageError
from shoal.training.checkpoint import retries
from shoal.training.checkpoint.store import Checkpoint, CheckpointStore
from shoal.training.state.snapshot import Outline, Snapshot

_LONGEST_PAUSE = 60.0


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


class Listener(Protocol):
    def report_saving(self, trouble: str) -> None:
        """Whenever `Saver.trouble` begins or ends."""

    def report_writing(self, is_writing: bool) -> None:
        """Before and after each checkpoint."""


class Saver:
    def __init__(self, store: CheckpointStore, listener: Listener) -> None:
        self.store = store
        self.saved: Position | None = (0, 0)
        """The checkpoint that exists or is being written. The start needs none."""
        self.interval = Interval()
        self.trouble = ""
        """Why the latest checkpoint could not be written."""
        self._listener = listener
        self._copy: Snapshot | None = None
        self._lost: ShardLostError | None = None
        self._writer: threading.Thread | None = None
        self._saved_at = self._retry_at = time.monotonic()
        self._pauses = retries.pauses(_LONGEST_PAUSE)

    @property
    def age(self) -> float:
        """Seconds since the job's last checkpoint, whoever wrote it. The leader's is passed on."""
        return time.monotonic() - self._saved_at

    @age.setter
    def age(self, seconds: float) -> None:
        self._saved_at = time.monotonic() - seconds

    def is_due(self, step: int) -> bool:
        if self.interval.steps and step % self.interval.steps == 0:
            return True
        if self._writer and self._writer.is_alive():
            return False
        if self.trouble:
            return time.monotonic() >= self._retry_at
        return 0 < self.interval.seconds <= self.age

    def wants_room(self, step: int) -> bool:
        """Whether the first checkpoint is at least half way due."""
        if self._writer:
            return False
        if self.interval.steps:
            return 2 * (step % self.interval.steps) >= self.interval.steps
        return 0 < self.interval.seconds <= 2 * self.age

    def reserve_room(self, outline: Outline) -> None:
        """Filling new memory takes several times as long as copying into memory in use."""

        def reserve() -> None:
            self._copy = Snapshot(outline, [spec.allocate().zero_() for spec in outline.specs])

        self._start(reserve)

    def save_in_background(self, checkpoint: Checkpoint) -> None:
        self.flush()
        self._check_the_shards()
        self._copy = checkpoint.snapshot.copy(reusing=self._copy)
        frozen = dataclasses.replace(checkpoint, snapshot=self._copy)
        self.saved = checkpoint.position
        self._listener.report_writing(True)
        self._start(lambda: self._write(frozen))

    def save(self, checkpoint: Checkpoint) -> None:
        self.flush()
        self.saved = checkpoint.position
        self._listener.report_writing(True)
        self._write(checkpoint)
        self._check_the_shards()

    def flush(self) -> None:
        if self._writer:
            self._writer.join()

    def _check_the_shards(self) -> None:
        """Writers that have lost each other can never save again, so their replica must end."""
        if self._lost:
            raise self._lost

    def _start(self, work: Callable[[], None]) -> None:
        self._writer = threading.Thread(target=work, name="shoal-saver")
        self._writer.start()

    def _write(self, checkpoint: Checkpoint) -> None:
        before = self.trouble
        try:
            self.store.save(checkpoint)
        except ShardLostError as error:
            self.saved, self._lost = None, error
            self.store.shards.close()  # So that no other writer waits for this one.
        except Exception as error:  # Each file system has errors of its own.
            self.saved, self._retry_at = None, time.monotonic() + next(self._pauses)
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
            self.trouble = f"cannot write checkpoints to {self.store.location}: {cause}"
        else:
            self.age, self.trouble, self._pauses = 0.0, "", retries.pauses(_LONGEST_PAUSE)
        if bool(before) != bool(self.trouble):
            self._listener.report_saving(self.trouble)
        self._listener.report_writing(False)
