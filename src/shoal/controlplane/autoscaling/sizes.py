"""The sizes that are worth a trial."""

import math
from dataclasses import dataclass
from functools import cached_property

_LEAST_RATIO = 1.2
"""Between two sizes that are compared. Noise would hide what a smaller change does."""


@dataclass(frozen=True)
class Sizes:
    least: int
    most: int
    micro_batches: int
    width: int = 1
    """A worker's processes. Each takes a micro-batch at a time, also as a replica's shard."""

    @cached_property
    def useful(self) -> list[int]:
        """A step lasts as long as its largest share, so a size helps only if it shrinks that."""
        by_share: dict[int, int] = {}
        for size in range(self.least, max(self.most, self.least) + 1):
            by_share.setdefault(math.ceil(self.micro_batches / (size * self.width)), size)
        return list(by_share.values())

    def at_most(self, size: int) -> int:
        return max((other for other in self.useful if other <= size), default=self.least)

    def above(self, size: int) -> list[int]:
        """The next, and one about twice as large: the second worker may cost what more repay."""
        return _near_and_far(size, [other for other in self.useful if other > size])

    def below(self, size: int) -> list[int]:
        return _near_and_far(size, [other for other in self.useful[::-1] if other < size])


def _near_and_far(size: int, others: list[int]) -> list[int]:
    """`others` lead away from `size`."""

    def ratio(other: int) -> float:
        return max(other / size, size / other)

    others = [other for other in others if ratio(other) >= _LEAST_RATIO] or others[-1:]
    within_double = [other for other in others[1:] if ratio(other) <= 2]
    return others[:1] + (within_double[-1:] or others[1:2])
