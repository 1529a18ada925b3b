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

from shoal.common.control.messages import MicroBatchId, ProgressReport, Spent

_NAMED_SAMPLES = 64
_POSITION = struct.Struct("qq")
_WORK = struct.Struct("dqddqd")
_ROUNDS = struct.Struct("q")
_HEARTBEAT = struct.Struct("qq")
_MICRO_BATCH = struct.Struct("qqq")
_SPENT = struct.Struct("6dq")
_NON_FINITE = struct.Struct("q")
_WORK_AT = _POSITION.size
_ROUNDS_AT = _WORK_AT + _WORK.size
_HEARTBEAT_AT = _ROUNDS_AT + _ROUNDS.size
_MICRO_BATCH_AT = _HEARTBEAT_AT + _HEARTBEAT.size
_SPENT_AT = _MICRO_BATCH_AT + _MICRO_BATCH.size
_NON_FINITE_AT = _SPENT_AT + _SPENT.size
_SAMPLES_AT = _NON_FINITE_AT + _NON_FINITE.size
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
    EXCHANGING = 6

    @property
    def needs_peers(self) -> bool:
        return self in (Activity.WAITING, Activity.EXCHANGING)

    @property
    def is_timed(self) -> bool:
        return self is not Activity.UNTIMED and not self.needs_peers

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ") if self.is_timed else ""


_PHASES: dict[int, int] = {
    Activity.LOADING_DATA: 0,
    Activity.COMPUTING_A_BATCH: 1,
    Activity.EXCHANGING: 2,
    Activity.WAITING: 3,
    Activity.OUTSIDE_THE_INNER_LOOP: 4,
}
"""The field of `Spent` that an activity's time goes to."""
_OTHER = len(_PHASES)


class ProgressPage:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self._memory = memory
        # These three are the writer's. They reach the page with each step, so hold whole steps.
        self._seconds = [0.0] * (_OTHER + 1)
        self._changed_at = time.monotonic()
        self._micro_batches = 0

    def show_activity(self, activity: Activity) -> None:
        """Each call counts as progress."""
        before, count = _HEARTBEAT.unpack_from(self._memory, _HEARTBEAT_AT)
        _HEARTBEAT.pack_into(self._memory, _HEARTBEAT_AT, activity, count + 1)
        self._charge(before, time.monotonic())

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
        self._charge(self.heartbeat()[0], now)
        _SPENT.pack_into(self._memory, _SPENT_AT, *self._seconds, self._micro_batches)
        _WORK.pack_into(self._memory, _WORK_AT, *work)

    def show_non_finite_loss(self, step: int) -> None:
        """The first such step stays."""
        if self._non_finite_step() is None:
            _NON_FINITE.pack_into(self._memory, _NON_FINITE_AT, step + 1)

    def show_rounds(self, rounds: int) -> None:
        _ROUNDS.pack_into(self._memory, _ROUNDS_AT, rounds)

    def show_micro_batch(self, step: int, index: int, samples: Sequence[int]) -> None:
        named = samples[:_NAMED_SAMPLES]
        struct.pack_into(f"{len(named)}q", self._memory, _SAMPLES_AT, *named)
        _MICRO_BATCH.pack_into(self._memory, _MICRO_BATCH_AT, step, index, len(samples))

    def count_micro_batch(self) -> None:
        self._micro_batches += 1

    def clear_micro_batch(self) -> None:
        _MICRO_BATCH.pack_into(self._memory, _MICRO_BATCH_AT, 0, 0, 0)

    def read(self, *, with_micro_batch: bool = False) -> ProgressReport:
        step, total = _POSITION.unpack_from(self._memory)
        loss, samples, clock, pace, done, seconds = _WORK.unpack_from(self._memory, _WORK_AT)
        (rounds,) = _ROUNDS.unpack_from(self._memory, _ROUNDS_AT)
        known_loss = loss if samples and math.isfinite(loss) else None
        micro_batch = self._micro_batch() if with_micro_batch else None
        activity = self.heartbeat()[0]
        work = samples, clock, pace, done, seconds
        doing = micro_batch, activity.needs_peers, activity.words
        so_far = Spent(*_SPENT.unpack_from(self._memory, _SPENT_AT)), self._non_finite_step()
        return ProgressReport(step, total or None, rounds, known_loss, *work, *doing, *so_far)

    def _charge(self, activity: int, now: float) -> None:
        self._seconds[_PHASES.get(activity, _OTHER)] += now - self._changed_at
        self._changed_at = now

    def _non_finite_step(self) -> int | None:
        (stored,) = _NON_FINITE.unpack_from(self._memory, _NON_FINITE_AT)
        return stored - 1 if stored else None

    def _micro_batch(self) -> MicroBatchId | None:
        step, index, size = _MICRO_BATCH.unpack_from(self._memory, _MICRO_BATCH_AT)
        samples = struct.unpack_from(f"{min(size, _NAMED_SAMPLES)}q", self._memory, _SAMPLES_AT)
        return MicroBatchId(step, index, samples, size) if size else None
