"""Loading a micro-batch again, now and then, to see that it is the same."""

import dataclasses
import time
from collections.abc import Sequence

from msgspec import Struct

from shoal.errors import ShoalError
from shoal.training.data.loader import Loader, LoadRequest

_TIME_SHARE = 1 / 300


class Reload(Struct, array_like=True):
    """Of a step's first micro-batch."""

    digest: str
    seconds: float


class DataCheck:
    """Every replica loads it afresh, and the leader compares that with what it trained on."""

    def __init__(self) -> None:
        self.is_due = False
        self.original = ""
        """The leader's digest."""
        self._next_at = 0.0

    def reload(self, loader: Loader, order: LoadRequest) -> Reload:
        began_at = time.monotonic()
        # With other draws first, in case a transform writes into the stored samples.
        digest = loader.digest(order, after=dataclasses.replace(order, key=(*order.key, "again")))
        return Reload(digest.value, time.monotonic() - began_at)

    def compare(self, reloads: Sequence[Reload | None], step: int) -> bool:
        """For the leader. Returns whether the next pass is to be checked."""
        if not self.is_due:
            return time.monotonic() >= self._next_at
        for rank, reload in enumerate(reloads):
            if reload and reload.digest != self.original:
                where = f"on rank {rank}" if rank else "again"
                raise ShoalError(
                    f"the data is not repeatable: the first micro-batch of step {step} was "
                    f"different when it was loaded {where}. Look for files that differ, a cache of "
                    "augmented samples, draws by the time or from a generator that the dataset "
                    "does not hold, and changes to the dataset or its tensors during the loop"
                )
        cost = max((reload.seconds for reload in reloads if reload), default=0.0)
        self._next_at = time.monotonic() + cost / _TIME_SHARE
        return False
