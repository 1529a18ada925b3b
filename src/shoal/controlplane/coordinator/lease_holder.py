"""A coordinator's hold on its job: the port, the lease and the output folder."""

import asyncio
import contextlib
import os
import socket
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from shoal.common import network
from shoal.common.control.waiting import wait_for_event
from shoal.common.job import output, processes
from shoal.common.job.lease import FolderLease, open_lease
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Term
from shoal.errors import UsageError

_RENEW_EVERY = 0.3


class LeaseHolder:
    def __init__(self, folder: JobFolder, spec: JobSpec) -> None:
        self._folder, self._spec = folder, spec
        self._lease = open_lease(spec, folder)
        self._changed = asyncio.Event()
        self._renewing = asyncio.Lock()
        self._held_until = 0.0
        self._has_output = False
        self.trouble = ""
        """Why the lease could not be renewed."""
        self.term: Term
        self.listener: socket.socket

    @classmethod
    def take(
        cls, folder: JobFolder, previous: int, listener: socket.socket | None = None
    ) -> "LeaseHolder | None":
        """None if somebody else was quicker."""
        spec = folder.read_record().spec
        self, began_at = cls(folder, spec), _now()
        interim = self._lease.read()
        if interim is None or interim.number != previous:
            return None
        self.listener = listener or _listen(spec, spec.port or interim.port)
        host, port = network.host_of(name := self.listener.getsockname()), name[1]
        hosts = network.outside_addresses() if host == network.EVERY_INTERFACE else [host]
        self.term = replace(
            interim,
            number=previous + 1,
            holder=processes.identify(os.getpid()),
            hosts=tuple(hosts) or (network.LOOPBACK,),
            port=port,
        )
        if not self._lease.claim(self.term):
            return None
        self._confirm(self.term, began_at)
        return self

    @property
    def is_held(self) -> bool:
        """While it is, no successor can have begun. A coordinator that wakes from a freeze would
        take the workers that have left it for dead, so it asks this before it acts."""
        return _now() < self._held_until

    def record(self, **changes: Any) -> None:
        self.adopt(replace(self.term, **changes))

    def adopt(self, term: Term) -> None:
        if term != self.term:
            self.term = term
            self._changed.set()

    async def keep(self) -> None:
        while True:
            self._changed.clear()
            await self.renew()
            await wait_for_event(self._changed, min(_RENEW_EVERY, self._spec.liveness_timeout / 6))

    async def renew(self) -> None:
        async with self._renewing:
            self.term = replace(self.term, beat=self.term.beat + 1)
            await asyncio.to_thread(self._renew, self.term)

    async def vacate(self) -> NoReturn:
        self.record(holder=None, hosts=(), is_vacant=True)
        await self.renew()
        os._exit(0)

    def claim_output(self, output_dir: str) -> None:
        """A predecessor of this job may hold it for a while yet. Another job's claim raises."""
        owner = self._spec.lock_owner
        try:
            if not self._has_output:
                output.claim(output_dir, owner)
                self._has_output = True
        except output.InUseError as error:
            if error.owner not in (owner, ""):
                raise
        except UsageError:
            self._has_output = True  # Whoever writes a checkpoint will say what is wrong.

    def _renew(self, term: Term) -> None:
        began_at = _now()
        try:
            if not self._lease.renew(term):
                os._exit(0)  # The job and its workers are a successor's now.
        except OSError as error:
            self.trouble = str(error)
        else:
            self._confirm(term, began_at)

    def _confirm(self, term: Term, began_at: float) -> None:
        # Only half, so that one that is cut off loses the lease before it can drop the others.
        self._held_until = began_at + self._spec.liveness_timeout / 2
        if not isinstance(self._lease, FolderLease):  # Clients look in the folder.
            with contextlib.suppress(OSError):
                self._folder.write_term(term)


def _listen(spec: JobSpec, port: int) -> socket.socket:
    """On a predecessor's port if it can: agents that do not see the lease know only that."""
    host = spec.coordinator_host()
    with contextlib.suppress(OSError):
        return network.listen(host, port)
    return network.listen(host, 0)


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It counts the time that a machine slept.
