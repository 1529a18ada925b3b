"""The thread beside rank 0 that feeds the matcher, and posts its decisions."""

import contextlib
import select
import sys
import time
from dataclasses import dataclass

from shoal.common.control.connection import Connection
from shoal.horovod.collectives.matching import Matcher, Outbox
from shoal.horovod.collectives.protocol import SIZE_LIMIT, Closing, ToHub

_TICK = 0.25
_TIME_TO_FINISH = 600.0


@dataclass(frozen=True)
class StallLimits:
    """Seconds for which a collective may wait for a rank to call it. 0 is for ever."""

    warning: float
    failure: float


def serve(links: list[Connection], limits: StallLimits) -> None:
    """`links` are by rank. They are closed last, which tells each that all others are done."""
    matcher, ranks = Matcher(len(links)), {link.socket.fileno(): r for r, link in enumerate(links)}
    poller = select.poll()
    for fd in ranks:
        poller.register(fd, select.POLLIN)
    deadline, checked_at = float("inf"), 0.0
    while ranks and (now := time.monotonic()) < deadline:
        outbox: Outbox = []
        if now - checked_at >= _TICK:
            checked_at = now
            for warning in matcher.overdue(now, limits.warning):
                print(f"shoal: warning: {warning}", file=sys.stderr, flush=True)
            outbox += matcher.give_up(now, limits.failure)
        unread = [fd for fd, rank in ranks.items() if links[rank].has_unread]
        ready = [fd for fd, _ in poller.poll(0 if outbox or unread else _TICK * 1000)]
        for fd in dict.fromkeys(unread + ready):
            try:
                message = links[ranks[fd]].receive(ToHub, SIZE_LIMIT)
                outbox += matcher.on_message(ranks[fd], message, time.monotonic())
            except OSError:
                poller.unregister(fd)
                outbox += matcher.on_loss(ranks.pop(fd))
        for rank, message in outbox:
            if isinstance(message, Closing):
                deadline = now + _TIME_TO_FINISH * message.is_orderly
            with contextlib.suppress(OSError):  # It shows as a loss when that link is read.
                links[rank].send(message)
    for link in links:
        link.close()
