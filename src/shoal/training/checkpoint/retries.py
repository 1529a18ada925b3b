"""Trying a store again, since most of its failures pass."""

import errno
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shoal.common.checkpoint_format.manifest import DamageError
from shoal.errors import ShoalError

T = TypeVar("T")

PATIENCE = 60.0
"""Seconds after which a failure counts as lasting."""
_FIRST_PAUSE = 0.25
_REFUSALS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.EEXIST,
)


def pauses(longest: float) -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, longest)


def retrying(work: Callable[[], T], *, is_local: bool) -> T:
    """A local disk's refusal is final, unless it may be a network's doing."""
    deadline, waits = time.monotonic() + PATIENCE, pauses(PATIENCE / 4)
    while True:
        try:
            return work()
        except (ShoalError, DamageError):
            raise
        except Exception as error:  # Each file system has errors of its own.
            is_final = is_local and getattr(error, "errno", None) in _REFUSALS
            if is_final or time.monotonic() >= deadline:
                raise
        time.sleep(next(waits))
