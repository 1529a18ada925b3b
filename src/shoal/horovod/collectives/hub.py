"""The thread beside rank 0 that feeds the matcher, and posts its decisions."""

import contextlib
import select
import sys
import time
from dataclasses import dataclass

from shoal.common.control.connection import Connection
from shoal.horovod.collectives.matching import Mail, Matcher
from shoal.horovod.collectives.protocol import SIZE_LIMIT, Closing, ToHub

_TICK = 0.25
_TIME_TO_FINISH = 600.0


@dataclass(frozen=True)
class Patience:
    """Seconds for which a collective may wait for a rank to call it. 0 is for ever."""

    warning: float
    limit: float


def serve(links: list[Connection], patience: Patience) -> None:
    """`links` are by rank. They are closed last, which tells each that all others are done."""
    matcher, ranks = Matcher(len(links)), {link.socket.fileno(): r for r, link in enumerate(links)}
    poller = select.poll()
    for fd in ranks:
        poller.register(fd, select.POLLIN)
    deadline, checked_at = float("inf"), 0.0
    while ranks and (now := time.monotonic()) < deadline:
        mail: Mail = []
        if now - checked_at >= _TICK:
            checked_at = now
            for warning in matcher.overdue(now, patience.warning):
                print(f"shoal: warning: {warning}", file=sys.stderr, flush=True)
            mail += matcher.give_up(now, patience.limit)
        unread = [fd for fd, rank in ranks.items() if links[rank].has_unread]
        ready = [fd for fd, _ in poller.poll(0 if mail or unread else _TICK * 1000)]
        for fd in dict.fromkeys(unread + ready):
            try:
                message = links[ranks[fd]].receive(ToHub, SIZE_LIMIT)
                mail += matcher.on_message(ranks[fd], message, time.monotonic())
            except OSError:
                poller.unregister(fd)
                mail += matcher.on_loss(ranks.pop(fd))
        for rank, letter in mail:
            if isinstance(letter, Closing):
                deadline = now + _TIME_TO_FINISH * letter.is_orderly
            with contextlib.suppress(OSError):  # It shows as a loss when that link is read.
                links[rank].send(letter)
    for link in links:
        link.close()
