"""Waiting without a clock: the caller gives the time."""


class Timer:
    """It starts when it is first asked about, and again after each `reset`."""

    def __init__(self) -> None:
        self._since: float | None = None

    def has_lasted(self, seconds: float, now: float) -> bool:
        if self._since is None:
            self._since = now
        return now - self._since >= seconds

    def reset(self) -> None:
        self._since = None
