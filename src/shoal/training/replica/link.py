"""A replica's line to the rest of its job. It is never on a step's path."""

import contextlib
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from shoal.common.control import progress_page
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import (
    Assignment,
    FromReplica,
    Introduction,
    Mode,
    Note,
    Orphaned,
    Phase,
    ReplicaConfig,
    ReplicaStatus,
)
from shoal.common.linux import map_segment, wait_for_wakeup
from shoal.common.network import Address
from shoal.distributed.rendezvous.static import Place
from shoal.distributed.transport import StandstillError
from shoal.errors import ShoalError

_ISOLATED_AFTER = 2.0
"""Seconds for which a replica with no coordinator waits for a peer, before it saves the state."""

STANDSTILL, _LONGEST_STANDSTILL = 60.0, 600.0
"""Seconds without progress after which an exchange or a transfer is given up, and tried again."""

_LATE_AFTER, _ABSENT_AFTER = 60.0, 1800.0
"""For another launcher's ranks to reach their first step. One may be preparing data; or it may have
died, which not every launcher notices."""


class Link:
    """By itself, the link of a script that runs with no launcher."""

    def __init__(self) -> None:
        self.assignment: Assignment | None = Assignment(1, 0, 1, ("", 0))
        self.replica_status = ReplicaStatus()
        self.is_orphaned = False
        self._introduction: Introduction | None = None
        self.least_size = 1
        """The fewest replicas with which the job trains."""
        self.progress_page = progress_page.ProgressPage(bytearray(progress_page.SIZE))
        self.on_assignment: Callable[[Assignment], None] = lambda _: None
        """Runs on the thread that received it."""
        self.on_isolated: Callable[[], None] = lambda: None
        self._isolated_after, self._standstill = _ISOLATED_AFTER, STANDSTILL
        self._work = ""
        self._news = os.eventfd(0, os.EFD_CLOEXEC)

    def publish(self, **changes: Any) -> None:
        self.replica_status = replace(self.replica_status, **changes)

    def note(self, text: str) -> None:
        print(f"shoal: {text}", file=sys.stderr)

    def report_saving(self, trouble: str, *, is_blocked: bool = False) -> None:
        """`trouble` is empty once checkpoints are written again."""
        if bool(trouble) != bool(self.replica_status.save_trouble):
            self.note(trouble or "checkpoints are being written again")
        self.publish(save_trouble=trouble, waits_to_save=is_blocked)

    def report_writing(self, is_writing: bool) -> None:
        self.publish(is_writing_checkpoint=is_writing)

    def pass_on(self, message: FromReplica) -> None:
        """To the coordinator, if there is one."""

    def ask_to_leave(self) -> None:
        """Safe in a signal handler."""
        assert self.assignment is not None
        self._receive(replace(self.assignment, generation=2, mode=Mode.STOP))

    def close(self) -> None:
        pass

    def wait_for(
        self, wanted: Callable[[Assignment], bool], if_orphaned: Callable[[], None] | None = None
    ) -> Assignment:
        while (assignment := self.assignment) is None or not wanted(assignment):
            if self.is_orphaned and if_orphaned:
                if_orphaned()
                if_orphaned = None
            else:
                wait_for_wakeup(self._news)
        return assignment

    def wait_for_introduction(self) -> Introduction:
        while self._introduction is None:
            wait_for_wakeup(self._news)
        return self._introduction

    def pause(self, seconds: float, unless: Callable[[Assignment], bool]) -> bool:
        """Returns whether it was cut short."""
        deadline = time.monotonic() + seconds
        while not (self.assignment and unless(self.assignment)):
            try:
                wait_at_most(max(deadline - time.monotonic(), 0))(self._news, select.POLLIN)
            except TimeoutError:
                return False
            wait_for_wakeup(self._news)
        return True

    @contextlib.contextmanager
    def expecting_progress(self, work: str) -> Iterator[None]:
        """All replicas are at that work, so a long wait for one means a path that has failed."""
        outer, self._work = self._work, work
        try:
            yield
        except StandstillError:
            self._standstill = min(2 * self._standstill, _LONGEST_STANDSTILL)  # It may be slow.
            raise
        finally:
            self._work = outer

    def wait_unless(self, is_moot: Callable[[Assignment], bool]) -> Callable[[int, int], None]:
        """A way to wait for peers that gives up when the coordinator has."""

        def wait(fd: int, event: int) -> None:
            poller = select.poll()
            poller.register(fd, event)
            poller.register(self._news, select.POLLIN)
            began_at, is_secured = time.monotonic(), False
            while True:
                is_lost = self.assignment is not None and is_moot(self.assignment)
                give_up_after = self._standstill if self._work else math.inf
                secure_after = (
                    self._isolated_after if self.is_orphaned and not is_secured else math.inf
                )
                left = min(give_up_after, secure_after) - (time.monotonic() - began_at)
                timeout = 0 if is_lost else None if left == math.inf else max(left, 0) * 1000
                ready = dict(poller.poll(timeout))
                if fd in ready:
                    return
                if is_lost:
                    raise ConnectionAbortedError("a member was lost")
                if ready:
                    wait_for_wakeup(self._news)
                elif give_up_after <= secure_after:
                    raise StandstillError(f"{self._work} made no progress for {give_up_after:g} s")
                else:  # The peer may only be slow, so the group stays.
                    is_secured, self._isolated_after = True, 2 * self._isolated_after
                    self.on_isolated()

        return wait

    def _receive(self, message: Assignment | Orphaned | Introduction) -> None:
        if isinstance(message, Introduction):
            self._introduction = message
        elif isinstance(message, Orphaned):
            self.is_orphaned, self._isolated_after = message.is_so, _ISOLATED_AFTER
        else:
            self.assignment = message
            self.on_assignment(message)
        os.eventfd_write(self._news, 1)


class FixedLink(Link):
    """Under another launcher there is one group, which can only stop or break."""

    def __init__(self, place: Place, leader: Address) -> None:
        super().__init__()
        self.assignment = Assignment(1, place.rank, place.size, leader)
        self._launcher, self.least_size = place.launcher, place.size
        self._standstill = _LONGEST_STANDSTILL  # There is no second try.

    def wait_for(
        self, wanted: Callable[[Assignment], bool], if_orphaned: Callable[[], None] | None = None
    ) -> Assignment:
        if self.replica_status.trouble:
            if if_orphaned:
                if_orphaned()
            raise ShoalError(
                f"another rank was lost ({self.replica_status.trouble}), and under "
                f"{self._launcher} the job cannot go on without it; under Shoal's own launchers "
                "it would"
            )
        if self.replica_status.phase is Phase.TRAINING:  # Some rank has had a signal.
            self.ask_to_leave()
        return super().wait_for(wanted)

    def wait_unless(self, is_moot: Callable[[Assignment], bool]) -> Callable[[int, int], None]:
        in_training = super().wait_unless(is_moot)

        def wait(fd: int, event: int) -> None:
            (self._wait_to_begin if self.replica_status.rank is None else in_training)(fd, event)

        return wait

    def _wait_to_begin(self, fd: int, event: int) -> None:
        with contextlib.suppress(TimeoutError):
            return wait_at_most(_LATE_AFTER)(fd, event)
        self.note(f"waiting for the other ranks of {self._launcher} to reach their first step")
        try:
            wait_at_most(_ABSENT_AFTER - _LATE_AFTER)(fd, event)
        except TimeoutError:
            raise ShoalError(
                f"another rank of {self._launcher} did not reach its first step within "
                f"{_ABSENT_AFTER:g} s; if it has failed, its error is above"
            ) from None


class AgentLink(Link):
    def __init__(self, config: ReplicaConfig) -> None:
        super().__init__()
        self.assignment, self.least_size = None, config.least_size
        self.progress_page = progress_page.ProgressPage(map_segment(config.progress_page))
        self._agent = Connection.dial(config.agent, config.token, wait_at_most(None))
        self._agent.send(config.launch)
        self._is_first = config.shard == 0
        self._sending = threading.Lock()
        self._signalled = os.eventfd(0, os.EFD_CLOEXEC)
        self._wants_to_leave = False
        self._closed = False
        threading.Thread(target=self._listen, name="shoal-link", daemon=True).start()

    def publish(self, **changes: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            super().publish(wants_to_leave=self._wants_to_leave, **changes)
            self._agent.send(self.replica_status)

    def note(self, text: str) -> None:
        if self._is_first:
            self.pass_on(Note(text))
        else:  # Most often the replica's first process says the same.
            super().note(text)

    def pass_on(self, message: FromReplica) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._agent.send(message)

    def ask_to_leave(self) -> None:
        # The handler may have interrupted a send, so the listening thread does this one.
        self._wants_to_leave = True
        os.eventfd_write(self._signalled, 1)

    def close(self) -> None:
        with self._sending:
            self._closed = True
            self._agent.close()

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._agent.socket, select.POLLIN)
        poller.register(self._signalled, select.POLLIN)
        with contextlib.suppress(OSError, ValueError):
            while True:
                if self._signalled in dict(poller.poll()):
                    wait_for_wakeup(self._signalled)
                    self.publish()
                else:
                    self._receive(self._agent.receive(Assignment | Orphaned | Introduction))
        if not self._closed:  # Without its agent a replica is dead to the job, and must not act.
            os._exit(1)
