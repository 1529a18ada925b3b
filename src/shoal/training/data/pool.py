"""A replica's loader processes, which are forked, and end at once when they are stopped."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import ForkContext, ForkProcess
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing  # Makes tensors cross between processes in shared memory.

from shoal.common import linux

_STOP_TIMEOUT = 5.0


class _Process(ForkProcess):
    # When one dies, the executor terminates the others and waits for them. They ignore SIGTERM.
    terminate = ForkProcess.kill


class _Context(ForkContext):
    """Forked, so that datasets need not be picklable."""

    Process = _Process


class Pool(ProcessPoolExecutor):
    def __init__(self, workers: int, set_up: Callable[[], None]) -> None:
        self._sockets = tempfile.mkdtemp(prefix="shoal-")
        """For those through which tensors are passed, which a killed process leaves behind."""
        super().__init__(workers, _Context(), _become_loader, (set_up, os.getpid(), self._sockets))

    def stop(self) -> None:
        # They hold nothing of value, and one may be stuck in a read.
        for process in list(self._processes.values()):
            process.kill()
        manager: Any = self._executor_manager_thread
        results: Any = self._result_queue
        self.shutdown(wait=False)
        if manager:  # Python's exit waits for that thread, and races with its clean-up.
            results._writer.close()  # It may be reading half a batch.
            manager.join(_STOP_TIMEOUT)
        shutil.rmtree(self._sockets, ignore_errors=True)


def _become_loader(set_up: Callable[[], None], parent: int, sockets: str) -> None:
    linux.die_with_parent(parent)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # The replica needs its data to finish its step.
    multiprocessing.current_process()._config["tempdir"] = sockets  # type: ignore[attr-defined]
    torch.set_num_threads(1)
    _unshare_offsets()
    set_up()


def _unshare_offsets() -> None:
    """A file that was open before the fork has one offset for all processes, which each would
    move under the others' reads."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            fd = int(link.name)
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            is_read = flags & os.O_ACCMODE != os.O_WRONLY
            if fd > 2 and is_read and stat.S_ISREG(os.fstat(fd).st_mode):
                own = os.open(link, flags & ~os.O_NOFOLLOW)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
