"""An agent's connection to whichever process is the job's coordinator."""

import asyncio
import contextlib
import os
from collections import deque
from pathlib import Path

from shoal.control.messages import AgentConfig, Note, Output
from shoal.control.stream import Stream
from shoal.errors import ShoalError
from shoal.job import output
from shoal.job.launch import start_coordinator
from shoal.job.store import JobFolder

_RETRY = 0.1
_VACANCY = 1.0
"""How long the lease stays free before an agent takes it. Whoever is killing the whole job, one
process after another, should not have to race a successor."""
_MAX_SUCCESSORS = 3
_BACKLOG = 1000


class Uplink:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._folder = JobFolder(Path(config.folder))
        self._stream: Stream | None = None
        self._backlog: deque[Output | Note] = deque(maxlen=_BACKLOG)

    async def connect(self) -> Stream | None:
        """None if the job is over, or no coordinator can be had for it."""
        self._stream = None
        vacant_for, successors = 0.0, 0
        with contextlib.suppress(ShoalError, FileNotFoundError):
            while self._is_wanted():
                if (term := self._folder.read_term()) and self._folder.has_coordinator():
                    vacant_for = 0.0
                    with contextlib.suppress(OSError):
                        return await Stream.dial(term.address, self._config.token)
                elif vacant_for >= _VACANCY:
                    if successors == _MAX_SUCCESSORS:
                        break
                    vacant_for, successors = 0.0, successors + self._start_successor()
                await asyncio.sleep(_RETRY)
                vacant_for += _RETRY
        return None

    def open(self, stream: Stream) -> None:
        """Call once the agent has introduced itself on `stream`."""
        self._stream = stream
        while self._backlog:
            stream.send(self._backlog.popleft())

    async def forward(self, message: Output | Note) -> None:
        if self._stream is None:
            self._backlog.append(message)
        else:
            self._stream.send(message)
            await self._stream.drain()

    def _is_wanted(self) -> bool:
        same_job = self._folder.read_record().token == self._config.token
        return same_job and self._folder.read_status().status.is_active

    def _start_successor(self) -> bool:
        lease = self._folder.take_lease()
        if lease is None:
            return False
        locks = [lease]
        try:
            if self._is_wanted():
                output_dir = self._folder.read_status().output_dir
                if (claim := output.claim(output_dir, f"job {self._folder.name}")) is not None:
                    locks.append(claim)
                start_coordinator(self._folder, locks, take_over=True)
        finally:
            for lock in locks:
                os.close(lock)
        return True
