"""Who computes a micro-batch a second time, and what follows if the bits differ. Pure decisions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Results = dict[int, str]
"""One replica's digests, by micro-batch."""
Votes = dict[int, list[tuple[int, str]]]
"""By micro-batch, each rank that has computed it, and what that got."""


@dataclass(frozen=True)
class Finding:
    micro_batch: int
    """One that shows it."""
    ranks: list[int]
    """Those that are at fault, or else those that computed it."""
    is_certain: bool = False
    """The other replicas agree with each other."""
    is_repeatable: bool = False
    """Each of two replicas agrees with itself, but not with the other."""


def choose(shares: Sequence[range], rank: int, turn: int) -> tuple[int | None, int | None]:
    """One of this replica's own micro-batches, and that of the rank before it."""
    own, other = (s[turn % len(s)] if s else None for s in (shares[rank], shares[rank - 1]))
    return own, other


def find_disputes(results: Sequence[Results]) -> Votes:
    votes = add_votes({}, results)
    return {index: cast for index, cast in votes.items() if len({got for _, got in cast}) > 1}


def add_votes(votes: Votes, results: Sequence[Results]) -> Votes:
    votes = {index: list(cast) for index, cast in votes.items()}
    for rank, own in enumerate(results):
        for index, digest in own.items():
            votes.setdefault(index, []).append((rank, digest))
    return votes


def to_decide(disputes: Votes, rank: int, size: int) -> list[int]:
    """The micro-batches that this replica computes next. Each goes to a third, if possible one
    in no dispute. With no third, both compute it again, to see whether they repeat themselves."""
    if size == 2:
        return sorted(disputes)
    involved = {voter for cast in disputes.values() for voter, _ in cast}
    others = [other for other in range(size) if other not in involved]
    mine = []
    for number, (index, cast) in enumerate(sorted(disputes.items())):
        thirds = others or [other for other in range(size) if other not in dict(cast)]
        if thirds[number % len(thirds)] == rank:
            mine.append(index)
    return mine


def judge(votes: Votes, size: int) -> Finding:
    """Blames replicas only if they are few, and explain every dispute."""
    faulty: dict[int, int] = {}
    undecided = []
    for index, cast in sorted(votes.items()):
        (usual, count), (_, runner_up) = Counter(got for _, got in cast).most_common(2)
        if count > runner_up:
            faulty |= {rank: index for rank, got in cast if got != usual}
        else:
            undecided.append(index)
    unexplained = [i for i in undecided if faulty.keys().isdisjoint(dict(votes[i]))]
    if faulty and not unexplained and len(faulty) < max(size / 2, 2):
        return Finding(faulty[min(faulty)], sorted(faulty), is_certain=True)
    index = min(unexplained or votes)
    is_repeatable = size == 2 and all(len(set(cast)) == 2 for cast in votes.values())
    return Finding(index, sorted(dict(votes[index])), is_repeatable=is_repeatable)
