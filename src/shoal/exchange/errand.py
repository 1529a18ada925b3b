"""Work that may block for ever, done where the training thread can walk away from it."""

import atexit
import os
import select
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from shoal import linux
from shoal.control.connection import Wait

T = TypeVar("T")

_EXIT_GRACE = 1.0
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class Errand(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.done = threading.Event()
        self._bell = linux.close_with(self, os.eventfd(0, os.EFD_CLOEXEC))
        self._error: Exception | None = None
        thread = threading.Thread(target=self._run, args=(work,), name="shoal-errand", daemon=True)
        _threads.add(thread)
        thread.start()

    def result(self, wait: Wait) -> T:
        """Raises OSError if the work failed, or `wait` gave up on it."""
        wait(self._bell, select.POLLIN)
        if self._error:
            raise ConnectionError(str(self._error).partition("\n")[0]) from self._error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        self.done.set()
        os.eventfd_write(self._bell, 1)


@atexit.register
def _let_errands_end() -> None:
    # A thread that comes back from torch while the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_GRACE
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))
