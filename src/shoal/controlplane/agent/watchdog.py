"""Tells a replica that is stuck from one that is slow, or waiting for others."""

from shoal.common.control.progress_page import Activity

_LONGEST_GAP = 1.0


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._heartbeat: tuple[Activity, int] | None = None
        self._looked_at = 0.0
        self._unchanged_for = 0.0

    def is_stuck(self, heartbeat: tuple[Activity, int], now: float) -> bool:
        # If this process was frozen, with its machine say, the replica had no time to work either.
        elapsed, self._looked_at = min(now - self._looked_at, _LONGEST_GAP), now
        self._unchanged_for = self._unchanged_for + elapsed if heartbeat == self._heartbeat else 0.0
        self._heartbeat = heartbeat
        return heartbeat[0].is_timed and self._unchanged_for > self._timeout
