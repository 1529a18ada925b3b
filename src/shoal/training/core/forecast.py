"""Which gradients a pass will have, and when each will be final, going by the passes before it.

All replicas act on the same forecast. A wrong one costs time, and never changes the bits.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

_HISTORY = 8

Kind = tuple[int, int]
"""Of a pass: its number within the step, and the checksum of its layout."""


class Observation(Struct, array_like=True):
    """Of a replica's last micro-batch."""

    counts: bytes
    """By parameter, how often autograd added to its gradient."""
    order: list[int]
    """The parameters, as their gradients became final. Only the leader says."""
    stale: list[int]
    """The parameters whose gradients changed after they were sent."""


class Forecast(Struct, array_like=True):
    counts: bytes
    """By parameter, after how many additions its gradient is sent. With 0, only in the round."""
    order: list[int]


class Forecaster:
    """Every replica holds the forecasts, and the leader revises them."""

    def __init__(self) -> None:
        self.forecasts: dict[Kind, Forecast] = {}
        self._history: dict[Kind, deque[bytes]] = {}
        self._edited: dict[Kind, set[int]] = {}
        """Gradients that the script itself has changed after a backward pass."""

    def revise(self, kind: Kind, seen: Sequence[Observation], present: bytes) -> Forecast | None:
        """None if the forecast stands. A gradient is sent early only if every recent pass had it,
        and only after as many additions as any of them made."""
        if not seen:
            return None
        old, edited = self.forecasts.get(kind), self._edited.setdefault(kind, set())
        for one in seen:
            edited.update(i for i in one.stale if old and one.counts[i] <= old.counts[i])
        most = map(max, zip(*{one.counts for one in seen}, strict=True))
        history = self._history.setdefault(kind, deque(maxlen=_HISTORY))
        history.append(bytes(count * dense for count, dense in zip(most, present, strict=True)))
        counts = bytes(
            max(recent) if all(recent) and index not in edited else 0
            for index, recent in enumerate(zip(*set(history), strict=True))
        )
        if old and old.counts == counts:
            return None
        order = dict.fromkeys([*seen[0].order, *reversed(range(len(counts)))])
        return Forecast(counts, [index for index in order if counts[index]])
