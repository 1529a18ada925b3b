"""The share of a job's time that went into steps which were kept."""

from shoal.common.control.messages import ProgressReport


class Goodput:
    def __init__(self, share: float | None, active_seconds: float, step: int) -> None:
        """From where an earlier coordinator left off."""
        self.active_seconds = self._earlier = active_seconds
        self._kept, self._step = (share or 0.0) * active_seconds, step
        self._last: tuple[object, ProgressReport] = (None, ProgressReport())

    @property
    def share(self) -> float | None:
        return min(self._kept / self.active_seconds, 1.0) if self._kept else None

    def pass_time(self, now: float) -> None:
        self.active_seconds = self._earlier + now

    def observe(self, replica: object, progress: ProgressReport) -> None:
        """Take a reading of the replica that is furthest. One that is behind earlier readings
        has resumed from a checkpoint; the steps that it lost count as of average length."""
        before = self._last[1] if replica is self._last[0] else ProgressReport()
        if not (steps := progress.steps_done - before.steps_done):
            return
        first = progress.step - steps
        if progress.step < self._step:
            self._kept, self._step = self._kept * first / self._step, first
        seconds_per_step = (progress.seconds_in_steps - before.seconds_in_steps) / steps
        self._kept += seconds_per_step * (progress.step - (self._step if self._kept else first))
        self._step, self._last = progress.step, (replica, progress)
