"""Work that may block for ever, done where the training thread can walk away from it."""

import atexit
import os
import select
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from shoal.common import linux
from shoal.common.control.connection import Wait
from shoal.distributed.transport import StandstillError

T = TypeVar("T")

_EXIT_GRACE = 1.0
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class AbortableWork(Generic[T]):
    def __init__(self, work: Callable[[], T], device: torch.device | None = None) -> None:
        """Work on tensors must name its `device`, since a new thread begins on device 0."""
        self.done = threading.Event()
        self._wakeup = linux.close_with(self, os.eventfd(0, os.EFD_CLOEXEC))
        self.error: Exception | None = None
        thread = threading.Thread(
            target=self._run, args=(work, device), name="shoal-abortable", daemon=True
        )
        _threads.add(thread)
        thread.start()

    def result(self, wait: Wait, progress: Callable[[], int] = int) -> T:
        """Raises what the work or `wait` raised. A standstill counts only if `progress` agrees."""
        while True:
            before = progress()
            try:
                wait(self._wakeup, select.POLLIN)
                break
            except StandstillError:
                if progress() == before:
                    raise
        if self.error:
            try:
                raise self.error
            finally:  # Its traceback has this frame, and a cycle would keep the caller's tensors.
                self.error = None
        return self._value

    def _run(self, work: Callable[[], T], device: torch.device | None) -> None:
        try:
            if device and device.type != "cpu":
                torch.accelerator.set_device_index(device)
            self._value = work()
        except Exception as error:
            if isinstance(error, ConnectionError):  # Its frames would keep the work's tensors.
                error.__traceback__ = error.__context__ = error.__cause__ = None
            self.error = error
        self.done.set()
        os.eventfd_write(self._wakeup, 1)


@atexit.register
def _join_threads() -> None:
    # A thread that comes back from torch while the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_GRACE
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))
