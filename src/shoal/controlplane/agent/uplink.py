"""An agent's connection to whichever process is the job's coordinator."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

from shoal.common.control.messages import (
    FromAgent,
    Hello,
    Metrics,
    Note,
    Output,
    Rewind,
    Shutdown,
    ToAgent,
    Welcome,
)
from shoal.common.control.stream import Stream
from shoal.common.network import Address, is_ipv6, is_literal, is_loopback
from shoal.controlplane.agent.discovery import Discovery

_RETRY = 0.1
_HEAD_START = 0.2
"""That each address gets over the next, so that agents choose alike where several work."""
_FAMILY_HEAD_START = 1.5
"""Of the first address's kind, IPv4 or IPv6, over the other, since a job's workers must agree."""
_BACKLOG = 1000
_KEPT_METRICS = 20_000
_MOST_UNSENT = 1 << 18


class Uplink:
    def __init__(self, discovery: Discovery, hello: Callable[[], Hello]) -> None:
        self._discovery, self._hello = discovery, hello
        self._timeout = discovery.config.spec.liveness_timeout
        self.stream: Stream | None = None
        self.is_open = False
        """The coordinator has welcomed this agent on `stream`."""
        self._abandoned: list[Stream] = []
        self._backlog: deque[Output | Note] = deque(maxlen=_BACKLOG)
        self._metrics: deque[Metrics] = deque(maxlen=_KEPT_METRICS)
        """The latest, for the next coordinator: the last one may not have written them."""
        self._heard_at = time.monotonic()
        self._local_host = ""

    @property
    def absent_for(self) -> float:
        """Seconds since a coordinator last acted as one. One without its lease only welcomes."""
        return time.monotonic() - self._heard_at

    async def receive(self) -> ToAgent:
        while True:
            if self.stream is None:
                if isinstance(found := await self._find(), Shutdown):
                    return found
                self.stream = found
                found.send(self._hello())
            try:
                async with asyncio.timeout(self._timeout):
                    message: ToAgent = await self.stream.receive(ToAgent)
            except OSError:
                # A coordinator takes a closed connection for a death, so this one stays open
                # until another has replaced it.
                self._abandoned = [s for s in (*self._abandoned, self.stream) if _is_kept(s)]
                self.stream, self.is_open = None, False
                continue
            if isinstance(message, Welcome):
                self._open(self.stream)
            else:
                self._heard_at = time.monotonic()
            return message

    def send(self, message: FromAgent) -> None:
        if isinstance(message, Metrics):
            self._metrics.append(Metrics(message.line, True, message.known_by))
        elif isinstance(message, Rewind):
            self._metrics.clear()
        if self.stream and self.is_open:
            self.stream.send(message)
        elif isinstance(message, Output | Note):
            self._backlog.append(message)

    async def forward(self, message: FromAgent) -> None:
        """Holds up a replica that prints faster than a live coordinator reads."""
        self.send(message)
        while self.stream and self.stream.unsent > _MOST_UNSENT:
            await asyncio.sleep(0.01)

    def close(self) -> None:
        for stream in filter(None, (self.stream, *self._abandoned)):
            stream.close()

    def _open(self, stream: Stream) -> None:
        self.is_open = True
        if not is_loopback(stream.local_host):
            self._local_host = stream.local_host
        while self._abandoned:
            self._abandoned.pop().close()
        while self._backlog:
            stream.send(self._backlog.popleft())
        for entry in self._metrics:
            stream.send(entry)

    async def _find(self) -> Stream | Shutdown:
        calls: dict[Address, asyncio.Task[Stream]] = {}
        try:
            while True:
                addresses = await asyncio.to_thread(self._discovery.look, self.absent_for)
                if isinstance(addresses, Shutdown):
                    return addresses
                for turn, address in enumerate(addresses):
                    if address not in calls:
                        delay = turn * _HEAD_START + self._handicap(address[0], addresses)
                        calls[address] = asyncio.create_task(self._dial(address, delay))
                if calls:
                    await asyncio.wait(
                        calls.values(), timeout=_RETRY, return_when="FIRST_COMPLETED"
                    )
                for address in [address for address, call in calls.items() if call.done()]:
                    try:
                        return calls.pop(address).result()
                    except OSError as error:
                        if shutdown := self._discovery.on_failure(address, error):
                            return shutdown
                await asyncio.sleep(_RETRY)
        finally:
            for call in calls.values():
                if not call.cancel():
                    with contextlib.suppress(OSError):
                        call.result().close()

    def _handicap(self, host: str, addresses: tuple[Address, ...]) -> float:
        """A worker that has met a coordinator prefers the kind of address that it used then."""
        if not is_literal(host):
            return 0.0
        preferred = self._local_host or next(other for other, _ in addresses if is_literal(other))
        return _FAMILY_HEAD_START * (is_ipv6(host) != is_ipv6(preferred))

    async def _dial(self, address: Address, delay: float) -> Stream:
        await asyncio.sleep(delay)
        return await Stream.dial(address, self._discovery.config.token)


def _is_kept(stream: Stream) -> bool:
    if stream.is_over:
        stream.close()
    return not stream.is_over
