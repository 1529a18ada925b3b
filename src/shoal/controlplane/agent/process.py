"""One process of a replica, as its agent sees it."""

import asyncio
import contextlib
import os
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
import psutil

from shoal.common.control import progress_page
from shoal.common.control.messages import (
    QUIET_STACK_SIGNAL,
    STACK_SIGNAL,
    Assignment,
    Exit,
    FromReplica,
    Introduction,
    Orphaned,
    Output,
    Phase,
    ReplicaReport,
    ReplicaStatus,
    Traits,
)
from shoal.common.control.stream import Stream
from shoal.common.job import log
from shoal.common.linux import Segment, count_oom_kills
from shoal.common.spawn import hooks
from shoal.common.spawn.client import Spawner
from shoal.controlplane.agent.watchdog import Watchdog

_TIME_TO_EXIT = 10.0
_LONGEST_LINE = 1 << 16
_LAST_LINES = 40
_LAST_CHARACTERS = 8000
_DRAIN_TIMEOUT = 1.0
_BAR_INTERVAL = 10.0
_TIME_TO_PRINT = 0.25


class ReplicaProcess:
    def __init__(
        self,
        launch: int,
        first_rank: int,
        spawner: Spawner,
        watchdog: Watchdog,
        on_change: Callable[[], None],
        forward: Callable[[Output | FromReplica], Awaitable[None]],
    ) -> None:
        self.launch = launch
        self._first_rank = first_rank
        self.progress_page = Segment(progress_page.SIZE)
        self._progress = progress_page.ProgressPage(self.progress_page.memory)
        self.traits_page = Segment(hooks.PAGE_SIZE)
        self._traits = Traits()
        self._spawner = spawner
        self._watchdog = watchdog
        self._stuck = ""
        self._oom_kills = count_oom_kills()
        self._on_change = on_change
        self._forward = forward
        self.status: ReplicaStatus | None = None
        self.exit: Exit | None = None
        self._assignment: Assignment | None = None
        self._link: Stream | None = None
        self._readers: list[asyncio.Task[None]] = []
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._stopping = self._is_orphaned = False

    @property
    def rank(self) -> int:
        latest = self.status.rank if self.status else None
        return self._first_rank if latest is None else latest

    @property
    def may_save(self) -> bool:
        """Or be about to load what another has saved."""
        if self.status is None or self.exit:
            return False
        return self.status.rank == 0 or self.status.phase is not Phase.TRAINING

    def start(self, command: tuple[str, ...], env: dict[str, str]) -> None:
        pipes = [os.pipe(), os.pipe()]
        self._spawner.spawn(self.launch, command, env, [write for _, write in pipes])
        streams: tuple[log.Stream, log.Stream] = ("out", "err")
        for stream, (read, write) in zip(streams, pipes, strict=True):
            os.close(write)
            self._readers.append(asyncio.create_task(self._ship(stream, read)))

    def end_unstarted(self) -> None:
        self.exit = Exit(-signal.SIGTERM)

    def report(self) -> ReplicaReport:
        progress = self._progress.read(with_micro_batch=self.exit is not None)
        self.read_traits()
        return ReplicaReport(self.launch, self.status, progress, self.exit, self._traits)

    def read_traits(self) -> bool:
        """Returns whether they have changed."""
        before = self._traits
        with contextlib.suppress(msgspec.DecodeError):  # Empty, or being written.
            self._traits = msgspec.json.decode(
                self.traits_page.memory[:].rstrip(b"\0"), type=Traits
            )
        return self._traits != before

    def is_frozen(self) -> bool:
        if self.status is None or self.exit is not None or self._stopping:
            return False
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.status.pid).status() == psutil.STATUS_STOPPED
        return False

    def check_progress(self) -> None:
        if self.status is None or self.exit or self._stuck or self.is_frozen():
            return
        loop, heartbeat = asyncio.get_running_loop(), self._progress.heartbeat()
        if self._watchdog.is_stuck(heartbeat, loop.time()):
            self._stuck = heartbeat[0].words
            self._last_lines.clear()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.status.pid, STACK_SIGNAL)
            loop.call_later(_TIME_TO_PRINT, self.kill)

    async def read_stack(self) -> str:
        """A signal's handler writes it, so it comes whatever holds the replica's GIL."""
        status = self.status
        if self.exit:
            return "It has ended."
        if status is None or not status.stack_file:
            return "It has not called shoal.join."
        if self.is_frozen():
            return "It is stopped by a signal."
        path = Path(f"/proc/{status.pid}/fd/{status.stack_file}")
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
            os.kill(status.pid, QUIET_STACK_SIGNAL)
            await asyncio.sleep(2 * _TIME_TO_PRINT)
            if text := path.read_text(errors="replace").strip():
                return text
        return "It did not answer."

    def assign(self, assignment: Assignment | None) -> None:
        if assignment and assignment != self._assignment:
            self._assignment = assignment
            if self._link:
                self._link.send(assignment)

    def introduce(self, first: "ReplicaProcess") -> None:
        assert self._link is not None
        assert first.status is not None
        self._link.send(Introduction(first.status.port))

    def tell_orphaned(self, is_so: bool) -> None:
        if self._link and is_so != self._is_orphaned:
            self._is_orphaned = is_so
            self._link.send(Orphaned(is_so))

    def stop(self, grace: float) -> None:
        if not self._stopping:
            self._stopping = True
            self._spawner.signal(self.launch, signal.SIGTERM)
            asyncio.get_running_loop().call_later(grace, self.kill)

    def kill(self) -> None:
        self._spawner.signal(self.launch, signal.SIGKILL)

    async def serve(self, link: Stream) -> None:
        """Listen to the program, from its `shoal.join` to its end."""
        self._link = link
        if self._assignment:
            link.send(self._assignment)
        self._readers.append(asyncio.create_task(self._listen(link)))
        await self._readers[-1]
        if self.status and self.status.phase is Phase.GONE:
            # It has said and saved all that it will; a stray thread must not hold up the job.
            asyncio.get_running_loop().call_later(_TIME_TO_EXIT, self.kill)

    async def on_ended(self, code: int) -> None:
        # What it said last explains its end, so that goes first. A process that it detached
        # may keep the pipes open for ever.
        self._ended.set_result(None)
        await asyncio.wait(self._readers, timeout=_DRAIN_TIMEOUT)
        stderr_tail = "\n".join(self._last_lines)[-_LAST_CHARACTERS:] if code else ""
        was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        is_out_of_memory = was_killed and count_oom_kills() > self._oom_kills
        self.exit = Exit(code, stderr_tail, self._stuck, is_out_of_memory)
        self._on_change()

    async def _listen(self, link: Stream) -> None:
        try:
            while True:
                message = await link.receive(ReplicaStatus | FromReplica)
                if not isinstance(message, ReplicaStatus):
                    # A slow coordinator holds up a live process, but not a dead one's last status.
                    either = asyncio.ensure_future(self._forward(message)), self._ended
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                else:
                    self.status = message
                    self._on_change()
        except OSError:
            return

    async def _ship(self, stream: log.Stream, fd: int) -> None:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(fd, "rb", buffering=0)
        )
        pending, clock = b"", asyncio.get_running_loop().time
        shown_at = clock()
        while True:
            chunk = await reader.read(_LONGEST_LINE)
            *lines, pending = (pending + chunk).split(b"\n")
            if pending and (not chunk or len(pending) > _LONGEST_LINE):
                lines, pending = [*lines, pending], b""
            elif b"\r" in pending[:-1] and clock() - shown_at >= _BAR_INTERVAL:
                lines, shown_at = [*lines, pending], clock()
            if lines:
                texts = [_as_shown(line) for line in lines]
                if stream == "err":
                    self._last_lines.extend(texts)
                await self._forward(Output(stream, "\n".join(texts)))
            if not chunk:
                return


def _as_shown(line: bytes) -> str:
    """Of a progress bar that redraws itself, keep what a terminal would show last."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
