"""A connection to a launcher that waits out its replacement."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.wire import TOKEN_VARIABLE

_RETRY = 0.5
_TRIES = 3
_ANSWER_TIMEOUT = 60.0
_DIAL_TIMEOUT = 3.0
_PATIENCE = 90.0
"""Time for a launcher pod to be replaced, within a worker's default grace period."""


class _BrokenError(ConnectionError):
    pass


class LauncherConnection:
    def __init__(self, dial: Callable[[], Connection], patience: float) -> None:
        self._dial, self._patience = dial, patience
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._turn = threading.Lock()

    def _connect(self) -> Connection:
        """Raises OSError once patience has run out."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return self._dial()
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY)

    def call(self, request: object, kind: Any) -> Any:
        """For a request that may be repeated."""
        if self._pid != os.getpid():  # The connection is the parent's.
            self._connection, self._pid, self._turn = None, os.getpid(), threading.Lock()
        with self._turn:
            for _ in range(_TRIES - 1):
                with contextlib.suppress(_BrokenError):
                    return self._exchange(request, kind)
            return self._exchange(request, kind)

    def _exchange(self, request: object, kind: Any) -> Any:
        connection, self._connection = self._connection or self._connect(), None
        try:
            connection.send(request)
            answer = connection.receive(kind)
        except BaseException as error:  # Even an interrupt leaves it half way.
            connection.close()
            if isinstance(error, OSError):
                raise _BrokenError(f"the job's launcher does not answer: {error}") from error
            raise
        self._connection = connection
        return answer


def call_at(host: str, port: int) -> LauncherConnection:
    """From within a job, which has its token in the environment."""

    def dial() -> Connection:
        token = os.environ[TOKEN_VARIABLE]
        connection = Connection.dial((host, port), token, wait_at_most(_DIAL_TIMEOUT))
        connection.wait = wait_at_most(_ANSWER_TIMEOUT)
        connection.notice_a_dead_host()
        return connection

    return LauncherConnection(dial, _PATIENCE)
