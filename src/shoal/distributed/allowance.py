"""How much of a device's memory partial sums may take. What is more waits in host memory.

A smaller job gives each replica a longer share, and that needs more partial sums. So the bound is
set at the start, for the smallest size that the job may come to.
"""

import math
import os

import torch

from shoal.common import units
from shoal.distributed import devices
from shoal.errors import UsageError

VARIABLE = "SHOAL_SUM_MEMORY"
EXCHANGE_BYTES = 512 << 20
"""The most that the parts on their way through an exchange take besides."""

_SHARE_OF_A_DEVICE = 1 / 4
_WORTH_STATING = 64 << 20


def most_sums(micro_batches: int, replicas: int) -> int:
    """A bound on the partial sums, the total included, that any of at least so many replicas holds
    under even shares: one for each whole subtree in its share, and one for each level of those."""
    longest = -(-micro_batches // max(replicas, 2))
    # A share that begins anywhere has two subtrees of each height, at worst.
    anywhere = round(3 * math.log2(longest + 1)) - 3
    return max(anywhere, micro_batches.bit_length() if replicas == 1 else 1)


def chosen_limit() -> int | None:
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        return units.parse_size(text)
    except UsageError as error:
        raise UsageError(f"{VARIABLE}: {error}") from None


class Allowance:
    """Until `settle` is called, there is no bound."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        limit = chosen_limit()
        self.limit = _SHARE_OF_A_DEVICE * devices.capacity(device) if limit is None else limit
        self._worst = self._stated = self._asked = 0
        self._granted = 0.0

    def settle(self, micro_batches: int, replicas: int, size: int) -> str:
        """For gradients of that size, and no fewer replicas. Returns what to tell the user."""
        worst = most_sums(micro_batches, replicas) * size
        if worst <= self._worst and size <= self._stated:
            return ""
        self._worst = max(worst, self._worst)
        self._stated = max(size, self._stated, int(min(worst, self.limit)) // size * size)
        if self.limit == math.inf and worst < _WORTH_STATING:
            return ""
        text = (
            f"down to {units.plural(replicas, 'replica')}, partial sums take at most "
            f"{units.format_size(self._stated)} of a replica's {self.device.type} memory "
            f"({self._stated // size} x the gradient), and their exchange at most "
            f"{units.format_size(EXCHANGE_BYTES)}"
        )
        if (rest := self._worst - self._stated) > 0:
            text += f"; up to {units.format_size(rest)} more wait in host memory"
        return text

    def room(self, wanted: int, size: int) -> int:
        """For how many of the wanted sums. Beyond what it has held so far, a device is given half
        of what it has never used, so that a job that has fitted goes on fitting."""
        if not self._stated:
            return wanted
        if (asked := min(wanted * size, self._stated)) > self._asked:
            self._asked = asked
            self._granted = min(asked, self._granted + devices.headroom(self.device) / 2)
        return max(min(wanted, int(self._granted) // size), 1)
