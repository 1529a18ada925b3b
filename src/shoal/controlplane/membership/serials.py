"""Numbers for attempts, launches and orders. A later one always has a higher number."""

NUMBERS_PER_TERM = 1 << 32
"""So the numbers of a later coordinator outrank all those of an earlier one."""


class Serials:
    def __init__(self, term: int) -> None:
        self._last = term * NUMBERS_PER_TERM

    def take(self) -> int:
        self._last += 1
        return self._last

    def follow_on_from(self, serial: int) -> None:
        self._last = max(self._last, serial)
