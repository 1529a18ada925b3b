"""A page of memory on which a replica shows its agent what it is doing.

Writing it costs a step no system call, the agent reads it whatever holds the replica's GIL, and
it outlives the replica, so a crash can be traced to the samples in hand. A read may overlap a
write; that blurs one progress report, and what is read after a death is exact.
"""

import contextlib
import math
import mmap
import struct
import time
from collections.abc import Iterator, Sequence
from enum import IntEnum

from shoal.common.control.messages import MicroBatchId, ProgressReport

_NAMED_SAMPLES = 64
_POSITION = struct.Struct("qq")
_WORK = struct.Struct("dqddqd")
_ROUNDS = struct.Struct("q")
_HEARTBEAT = struct.Struct("qq")
_MICRO_BATCH = struct.Struct("qqq")
_WORK_AT = _POSITION.size
_ROUNDS_AT = _WORK_AT + _WORK.size
_HEARTBEAT_AT = _ROUNDS_AT + _ROUNDS.size
_MICRO_BATCH_AT = _HEARTBEAT_AT + _HEARTBEAT.size
_SAMPLES_AT = _MICRO_BATCH_AT + _MICRO_BATCH.size
SIZE = _SAMPLES_AT + 8 * _NAMED_SAMPLES


class Activity(IntEnum):
    UNTIMED = 0
    """Outside any loop, or saving."""
    LOADING_DATA = 1
    COMPUTING_A_BATCH = 2
    OUTSIDE_THE_INNER_LOOP = 3
    WAITING = 4
    """For other replicas."""
    COPYING_STATE = 5

    @property
    def words(self) -> str:
        is_timed = self not in (Activity.UNTIMED, Activity.WAITING)
        return self.name.lower().replace("_", " ") if is_timed else ""


class ProgressPage:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self._memory = memory

    def show_activity(self, activity: Activity) -> None:
        """Each call counts as progress."""
        _HEARTBEAT.pack_into(self._memory, _HEARTBEAT_AT, activity, self.heartbeat()[1] + 1)

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self.heartbeat()[0]
        self.show_activity(activity)
        try:
            yield
        finally:
            self.show_activity(before)

    def heartbeat(self) -> tuple[Activity, int]:
        activity, count = _HEARTBEAT.unpack_from(self._memory, _HEARTBEAT_AT)
        return Activity(activity), count

    def show_step(self, step: int, total_steps: int | None = None) -> None:
        _POSITION.pack_into(self._memory, 0, step, total_steps or 0)

    def count_step(self, samples: int, began_at: float, loss: float, pace: float) -> None:
        """Adds one that this replica has just finished."""
        _, before, _, _, done, seconds = _WORK.unpack_from(self._memory, _WORK_AT)
        now = time.monotonic()
        work = loss, before + samples, now, pace, done + 1, seconds + now - began_at
        _WORK.pack_into(self._memory, _WORK_AT, *work)

    def show_rounds(self, rounds: int) -> None:
        _ROUNDS.pack_into(self._memory, _ROUNDS_AT, rounds)

    def show_micro_batch(self, step: int, index: int, samples: Sequence[int]) -> None:
        named = samples[:_NAMED_SAMPLES]
        struct.pack_into(f"{len(named)}q", self._memory, _SAMPLES_AT, *named)
        _MICRO_BATCH.pack_into(self._memory, _MICRO_BATCH_AT, step, index, len(samples))

    def clear_micro_batch(self) -> None:
        _MICRO_BATCH.pack_into(self._memory, _MICRO_BATCH_AT, 0, 0, 0)

    def read(self, *, with_micro_batch: bool = False) -> ProgressReport:
        step, total = _POSITION.unpack_from(self._memory)
        loss, samples, clock, pace, done, seconds = _WORK.unpack_from(self._memory, _WORK_AT)
        (rounds,) = _ROUNDS.unpack_from(self._memory, _ROUNDS_AT)
        known_loss = loss if samples and math.isfinite(loss) else None
        micro_batch = self._micro_batch() if with_micro_batch else None
        activity = self.heartbeat()[0]
        waits = activity is Activity.WAITING
        work = samples, clock, pace, done, seconds
        return ProgressReport(
            step, total or None, rounds, known_loss, *work, micro_batch, waits, activity.words
        )

    def _micro_batch(self) -> MicroBatchId | None:
        step, index, size = _MICRO_BATCH.unpack_from(self._memory, _MICRO_BATCH_AT)
        samples = struct.unpack_from(f"{min(size, _NAMED_SAMPLES)}q", self._memory, _SAMPLES_AT)
        return MicroBatchId(step, index, samples, size) if size else None
