"""When a collective can run, and why it never will: a pure decision."""

from collections import deque
from dataclasses import dataclass, field

from shoal.common.units import list_some
from shoal.horovod.collectives.protocol import (
    Blocked,
    Closing,
    FromHub,
    Goodbye,
    Kind,
    Op,
    Order,
    Part,
    Refusal,
    Request,
    ToHub,
)

Outbox = list[tuple[int, FromHub]]
"""Messages, each with the rank that is to get it."""

_ALIKE_ON_ALL_RANKS = (Kind.ALLREDUCE, Kind.BROADCAST, Kind.REDUCESCATTER, Kind.BARRIER)
_RANKS_NAMED = 8


@dataclass
class _Queue:
    """The unmatched requests of one name."""

    members: tuple[int, ...]
    since: float
    by_rank: dict[int, deque[Request]] = field(default_factory=dict)
    was_reported: bool = False

    @property
    def first(self) -> Request:
        return self.by_rank[min(self.by_rank)][0]

    def pop(self) -> dict[int, Request]:
        heads = {rank: self.by_rank[rank].popleft() for rank in sorted(self.by_rank)}
        self.by_rank = {rank: rest for rank, rest in self.by_rank.items() if rest}
        return heads


class Matcher:
    def __init__(self, size: int) -> None:
        self._everyone = tuple(range(size))
        self._queues: dict[tuple[tuple[int, ...], str], _Queue] = {}
        self._unmatched: dict[tuple[int, int], Request] = {}
        """By rank and serial."""
        self._blocked: dict[int, int] = {}
        self._joined: dict[int, Request] = {}
        self._gone: set[int] = set()
        self.is_closed = False

    def on_message(self, rank: int, message: ToHub, now: float) -> Outbox:
        if self.is_closed:
            return []
        match message:
            case Blocked(serial):
                self._blocked[rank] = serial
                return self._break_a_deadlock()
            case Goodbye(lingers):
                self._gone.add(rank)
                if not lingers or len(self._gone) == len(self._everyone):
                    return self._close(f"rank {rank} has ended", is_orderly=True)
                return self._match_all(now) + self._break_a_deadlock()
            case Request(kind=Kind.JOIN):
                self._joined[rank] = message
                return self._match_all(now)
        key = message.ranks, message.name
        queue = self._queues.setdefault(key, _Queue(message.ranks or self._everyone, now))
        queue.by_rank.setdefault(rank, deque()).append(message)
        self._unmatched[rank, message.serial] = message
        return self._match(key, now)

    def on_loss(self, rank: int) -> Outbox:
        return [] if self.is_closed else self._close(f"rank {rank} was lost")

    def overdue(self, now: float, patience: float) -> list[str]:
        """Each collective that has waited so long, once."""
        late = [q for q in self._queues.values() if now - q.since >= patience > 0]
        fresh = [queue for queue in late if not queue.was_reported]
        for queue in fresh:
            queue.was_reported = True
        return [self._describe_wait(queue, f" for {patience:g} s") for queue in fresh]

    def give_up(self, now: float, timeout: float) -> Outbox:
        late = [queue for queue in self._queues.values() if now - queue.since >= timeout > 0]
        if self.is_closed or not late:
            return []
        reason = self._describe_wait(late[0], f" for {timeout:g} s")
        waiting = {rank for queue in self._queues.values() for rank in queue.by_rank}
        return self._close(reason, to_blame=set(self._missing(late[0])) - waiting)

    def _missing(self, queue: _Queue) -> list[int]:
        return [r for r in queue.members if r not in queue.by_rank and r not in self._joined]

    def _match_all(self, now: float) -> Outbox:
        outbox = [message for key in list(self._queues) for message in self._match(key, now)]
        if self._joined and len(self._joined) + len(self._gone) == len(self._everyone):
            joined, self._joined = self._joined, {}
            last = next(reversed(joined))
            outbox += [(rank, Order(own.serial, (own,), last)) for rank, own in joined.items()]
        return outbox

    def _match(self, key: tuple[tuple[int, ...], str], now: float) -> Outbox:
        queue = self._queues[key]
        outbox: Outbox = []
        while queue.by_rank:
            missing = self._missing(queue)
            gone = [rank for rank in missing if rank in self._gone]
            if missing and not gone:
                return outbox
            requests = queue.pop()
            queue.since, queue.was_reported = now, False
            for rank, request in requests.items():
                del self._unmatched[rank, request.serial]
            outbox += self._answer(queue.members, requests, gone)
        del self._queues[key]
        return outbox

    def _answer(
        self, members: tuple[int, ...], requests: dict[int, Request], gone: list[int]
    ) -> Outbox:
        first = next(iter(requests.values()))
        joined = [rank for rank in members if rank not in requests]
        fault = f"{name_ranks(gone)} ended without calling it" if gone else disagreement(requests)
        if joined and not fault and not _allows_joined_ranks(first):
            fault = f"{name_ranks(joined)} called join(), and can only add zeros to a sum"
        if fault:
            reason = f"{first.describe()}: {fault}"
            return [(r, Refusal(own.serial, reason, bool(gone))) for r, own in requests.items()]
        told = (first,) if first.kind in _ALIKE_ON_ALL_RANKS else tuple(requests.values())
        return [(r, Order(requests[r].serial if r in requests else None, told)) for r in members]

    def _break_a_deadlock(self) -> Outbox:
        stuck = {
            r: self._unmatched[r, s] for r, s in self._blocked.items() if (r, s) in self._unmatched
        }
        if len(stuck.keys() | self._joined.keys() | self._gone) < len(self._everyone):
            return []
        queues = {key: self._queues[key] for key in ((r.ranks, r.name) for r in stuck.values())}
        waits = [self._describe_wait(queue) for queue in queues.values()]
        reason = f"the ranks wait for each other: {'; '.join(waits[:_RANKS_NAMED])}"
        outbox: Outbox = []
        for key in queues:
            for rank, requests in self._queues.pop(key).by_rank.items():
                for request in requests:
                    del self._unmatched[rank, request.serial]
                    outbox.append((rank, Refusal(request.serial, reason)))
        return outbox

    def _describe_wait(self, queue: _Queue, how_long: str = "") -> str:
        missing = name_ranks(self._missing(queue))
        return f"{queue.first.describe()} has waited{how_long} for {missing} to call it"

    def _close(
        self, reason: str, *, is_orderly: bool = False, to_blame: set[int] | None = None
    ) -> Outbox:
        self.is_closed = True
        return [(r, Closing(reason, is_orderly, r in (to_blame or ()))) for r in self._everyone]


def disagreement(requests: dict[int, Request]) -> str:
    """The first way in which matched requests do not fit together."""
    (first_rank, first), *others = requests.items()
    for rank, other in others:
        for subject, ours, theirs in _comparisons(first, other):
            if ours != theirs:
                return f"{subject} is {ours} on rank {first_rank}, and {theirs} on rank {rank}"
    return ""


def _comparisons(first: Request, other: Request) -> list[tuple[str, object, object]]:
    found: list[tuple[str, object, object]] = [
        ("the call", first.kind.value, other.kind.value),
        ("the op", first.op.value, other.op.value),
        ("the root rank", first.root, other.root),
        ("the number of tensors", len(first.parts), len(other.parts)),
    ]
    for ours, theirs in zip(first.parts, other.parts, strict=False):
        if ours == theirs:
            continue
        which = f" of {ours.label!r}" if ours.label else ""
        found.append((f"the type{which}", ours.dtype, theirs.dtype))
        found.append((f"the device{which}", _device(ours), _device(theirs)))
        may_differ_in_rows = first.kind in (Kind.ALLGATHER, Kind.ALLTOALL)
        if not (may_differ_in_rows and ours.shape[1:] == theirs.shape[1:]):
            found.append((f"the shape{which}", list(ours.shape), list(theirs.shape)))
    return found


def _device(part: Part) -> str:
    return "a GPU" if part.on_gpu else "the CPU"


def _allows_joined_ranks(request: Request) -> bool:
    is_sum = request.kind is Kind.ALLREDUCE and request.op in (Op.SUM, Op.AVERAGE, Op.ADASUM)
    return is_sum or request.kind is Kind.BARRIER


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {list_some(ranks, _RANKS_NAMED)}"
