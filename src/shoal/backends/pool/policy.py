"""Who should have which slots. It is a pure function of the claims, so every job finds the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

Slot = tuple[str, str]
"""A host, and a device or core of it."""
SlotGroup = tuple[Slot, ...]
"""The slots of one worker, all on one host."""


class Claim(Struct, frozen=True, kw_only=True):
    job: str
    priority: int = 0
    arrival: float = 0.0
    room: tuple[Slot, ...]
    """All that the job could use, those that it prefers first."""
    width: int = 1
    """Slots per worker."""
    least: int
    most: int
    """Both count workers."""
    is_fixed: bool = False
    """Its user chose its size, which is both of those."""
    assured: int = 0
    """Workers that such a job has been granted, and that nobody can take from it."""
    micro_batches: int = 0
    """Per step, if known."""
    groups: tuple[SlotGroup, ...] = field(default=(), name="seats")
    """What it holds now."""


def divide(claims: Sequence[Claim]) -> dict[str, list[SlotGroup]]:
    """The slot groups that each job should come to hold, those that it holds already first."""
    queue = sorted(claims, key=lambda claim: (-claim.priority, claim.arrival, claim.job))
    first = _Division(queue)
    first.grant_minimums()
    first.share_the_rest()
    # Handing out groups one by one may move a worker for nothing, so they are dealt again.
    second = _Division(queue)
    sizes = {job: len(groups) for job, groups in first.groups.items()}
    for claim in queue:
        second.keep(claim, sizes[claim.job])
    fits = all(second.grow(claim, sizes[claim.job]) for claim in queue)
    return second.groups if fits else first.groups


def useful_sizes(claim: Claim) -> Iterator[int]:
    """Above the least. A step takes as long as its largest share of micro-batches."""

    def largest_share(workers: int) -> int:
        return -(-claim.micro_batches // (workers * claim.width))

    for size in range(claim.least + 1, claim.most + 1):
        if not claim.micro_batches or largest_share(size) < largest_share(size - 1):
            yield size


class _Division:
    def __init__(self, queue: list[Claim]) -> None:
        self._queue = queue
        self.groups: dict[str, list[SlotGroup]] = {claim.job: [] for claim in queue}
        self._given: set[Slot] = set()
        self._held = {slot for claim in queue for group in claim.groups for slot in group}

    def grant_minimums(self) -> None:
        for claim in self._queue:
            self.keep(claim, min(claim.assured, claim.most))
        for claim in self._queue:
            self.grow(claim, min(claim.assured, claim.most), in_part=True)
        awaited: set[Slot] = set()
        for claim in self._queue:
            # Behind a job that waits, none begins: a stream of small ones would starve it.
            is_behind = not claim.groups and not awaited.isdisjoint(claim.room)
            is_possible = len(_groups_in(claim.room, claim.width)) >= claim.least
            if is_possible and not is_behind and not self.grow(claim, claim.least):
                awaited.update(claim.room)

    def share_the_rest(self) -> None:
        """The job with the fewest slots grows next."""
        growing = {
            c.job: (c, useful_sizes(c)) for c in self._queue if len(self.groups[c.job]) >= c.least
        }
        while growing:
            claim, sizes = min(
                growing.values(), key=lambda g: len(self.groups[g[0].job]) * g[0].width
            )
            if len(growing) == 1:  # In one go, or a thousand workers would take seconds.
                room = len(self.groups[claim.job]) + len(self._candidates(claim))
                self.grow(claim, max((size for size in sizes if size <= room), default=0))
                return
            if (size := next(sizes, None)) is None or not self.grow(claim, size):
                del growing[claim.job]

    def keep(self, claim: Claim, size: int) -> None:
        self._give(claim, self._own(claim)[: max(size - len(self.groups[claim.job]), 0)])

    def grow(self, claim: Claim, size: int, *, in_part: bool = False) -> bool:
        if (missing := size - len(self.groups[claim.job])) <= 0:
            return True
        found = self._candidates(claim)[:missing]
        if in_part or len(found) == missing:
            self._give(claim, found)
        return len(found) == missing

    def _candidates(self, claim: Claim) -> list[SlotGroup]:
        """Its own, then idle ones, then those that another job would have to give up."""
        groups = self._own(claim)
        for may_take in (False, True):
            used = self._given.union(*groups)
            slots = [s for s in claim.room if s not in used and (may_take or s not in self._held)]
            groups += _groups_in(slots[::-1] if may_take else slots, claim.width)
        return groups

    def _own(self, claim: Claim) -> list[SlotGroup]:
        room = set(claim.room)
        return [s for s in claim.groups if room.issuperset(s) and self._given.isdisjoint(s)]

    def _give(self, claim: Claim, groups: list[SlotGroup]) -> None:
        self.groups[claim.job] += groups
        self._given.update(*groups)


def _groups_in(slots: Sequence[Slot], width: int) -> list[SlotGroup]:
    by_host = defaultdict(list)
    for slot in slots:
        by_host[slot[0]].append(slot)
    return [
        tuple(sorted(own[start : start + width]))
        for own in by_host.values()
        for start in range(0, len(own) - width + 1, width)
    ]
