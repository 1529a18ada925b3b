"""The way that partial sums take: folded within each host first, and then over the network.

Replicas form nested *teams*: those of a host, those of a few adjacent hosts, and so on up to all.
In each stage a team folds the sums of its subteams, every member for one slice. So a replica has a
few peers in each stage, however large the job is. The totals go back the same way.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from shoal.distributed import tree
from shoal.distributed.plan import Plan
from shoal.distributed.tree import Node

_HALVINGS_PER_STAGE = 4
"""A team has up to 16 subteams."""

Hosts = list[list[int]]
"""The ranks on each host."""

SendSet = dict[int, Node]
"""By rank, a node that it has finished after the same number of micro-batches as the others."""

Slice = tuple[int, int]
"""A range of whatever is exchanged, all of which reaches from 0 to `Routes.whole`."""


class Link(NamedTuple):
    peer: int
    """It may be the replica itself."""
    slice: Slice
    nodes: list[Node]


class Stage(NamedTuple):
    """As one replica takes part in it."""

    outward: list[Link]
    """To those who take over its slice of its subteam's sums."""
    inward: list[Link]
    """From those who hold its new slice of each subteam's."""
    slice: Slice
    sums: list[Node]
    """What it folds those into."""
    is_within_a_host: bool


@dataclass(frozen=True)
class Routes:
    """Of one replica."""

    plan: Plan
    whole: int
    stages: list[Stage]
    send_sets: list[SendSet]
    """Nodes that their holders send ahead themselves, while they compute the next."""
    first_team: dict[int, Slice]
    """The slices of those among whom the send sets go, in the first stage between hosts."""
    load: float
    """The most that any replica holds of what is exchanged in all its stages, as a multiple."""

    @property
    def stages_between_hosts(self) -> int:
        return sum(not stage.is_within_a_host for stage in self.stages)


@dataclass(frozen=True, eq=False)
class _Team:
    members: tuple[int, ...]
    """In the order of their slices, which are equally long."""
    subteams: tuple["_Team", ...] = ()
    level: int = -1
    """That of a host is 0."""

    @classmethod
    def of(cls, subteams: list["_Team"], level: int) -> "_Team":
        """Each member's new slice lies within its old one, as far as that can be."""
        middles = {
            rank: (place + 0.5) / len(team.members)
            for team in subteams
            for place, rank in enumerate(team.members)
        }
        return cls(tuple(sorted(middles, key=middles.__getitem__)), tuple(subteams), level)

    def path_to(self, rank: int) -> list["_Team"]:
        """The teams of that replica, from the smallest."""
        inner = next((team for team in self.subteams if rank in team.members), None)
        return [*inner.path_to(rank), self] if inner else [self]

    def all_teams(self) -> list["_Team"]:
        return [*(team for sub in self.subteams for team in sub.all_teams()), self]

    def slice_of(self, rank: int, whole: int) -> Slice:
        length, place = whole // len(self.members), self.members.index(rank)
        return place * length, (place + 1) * length

    def holders_of(self, part: Slice, whole: int) -> list[tuple[int, Slice]]:
        length = whole // len(self.members)
        return [
            (
                self.members[place],
                (max(part[0], place * length), min(part[1], (place + 1) * length)),
            )
            for place in range(part[0] // length, -(-part[1] // length))
        ]


def make_routes(plan: Plan, hosts: Hosts, rank: int, *, sends_ahead: bool) -> Routes:
    everyone, whole = _form_teams(hosts)
    sums, ahead = _find_sums(plan, everyone, sends_ahead=sends_ahead and len(hosts) > 1)
    stages = _stages(everyone, whole, rank, sums)
    first = next((team for team in everyone.path_to(rank) if team.level == 1), _Team(()))
    send_sets: dict[int, SendSet] = {}
    for member in first.members:
        for node in ahead.get(member, ()):
            send_sets.setdefault(node[1] - plan.shares[member].start, {})[member] = node
    loads: dict[int, float] = {-1: max(map(len, plan.nodes))}
    for team in everyone.all_teams():
        parts = sum(len(sums[subteam]) for subteam in team.subteams)
        parts += sum(len(ahead.get(member, ())) for member in team.members if team.level == 1)
        loads[team.level] = max(loads.get(team.level, 0), parts / len(team.members))
    slices = {member: first.slice_of(member, whole) for member in first.members}
    in_order = [send_sets[done] for done in sorted(send_sets)]
    return Routes(plan, whole, stages, in_order, slices, sum(loads.values()))


def find_peers(hosts: Hosts, rank: int) -> frozenset[int]:
    """All with whom that replica may exchange under any plan. Each of them finds it in turn."""
    everyone, whole = _form_teams(hosts)
    stages = _stages(everyone, whole, rank, {team: [] for team in everyone.all_teams()})
    peers = {link.peer for stage in stages for link in (*stage.outward, *stage.inward)}
    peers.update(*(team.members for team in everyone.path_to(rank) if team.level <= 1))
    return frozenset(peers - {rank})


def _form_teams(hosts: Hosts) -> tuple[_Team, int]:
    """That of all replicas, and a length that every team's size divides."""
    halvings = (len(hosts) - 1).bit_length()
    levels = -(-halvings // _HALVINGS_PER_STAGE)

    def form(span: Node, level: int, left: int) -> _Team:
        if level == 0:
            return _Team.of([_Team((rank,)) for rank in hosts[span[0]]], 0)
        # Halved as the tree is, so that adjacent shares add up to whole subtrees.
        parts, now = [span], -(-left // level)
        for _ in range(now):
            parts = [half for part in parts for half in tree.halves(part) if half[0] < half[1]]
        return _Team.of([form(part, level - 1, left - now) for part in parts], level)

    everyone = form((0, len(hosts)), levels, halvings)
    return everyone, functools.reduce(math.lcm, {len(t.members) for t in everyone.all_teams()})


def _find_sums(
    plan: Plan, everyone: _Team, *, sends_ahead: bool
) -> tuple[dict[_Team, list[Node]], dict[int, list[Node]]]:
    """The subtrees that each team hands on, and those that each rank sends ahead instead."""
    sums: dict[_Team, list[Node]] = {}
    ahead: dict[int, list[Node]] = {}
    for team in everyone.all_teams():
        own = {node for rank in team.members for node in plan.nodes[rank]}
        sums[team] = tree.join(plan.root, own)
        for alone in team.subteams if team.level == 0 and sends_ahead else ():
            # Those to which no neighbour has anything to add.
            early = ahead[alone.members[0]] = [n for n in sums[alone][:-1] if n in sums[team]]
            for holder in (alone, team):
                sums[holder] = [node for node in sums[holder] if node not in early]
    return sums, ahead


def _stages(everyone: _Team, whole: int, rank: int, sums: dict[_Team, list[Node]]) -> list[Stage]:
    path, stages = everyone.path_to(rank), []
    for own, team in itertools.pairwise(path):
        if team.level == 0 and len(team.members) == 1:
            continue
        before, after = own.slice_of(rank, whole), team.slice_of(rank, whole)
        outward = [Link(*holder, sums[own]) for holder in team.holders_of(before, whole)]
        inward = [
            Link(*holder, sums[subteam])
            for subteam in team.subteams
            for holder in subteam.holders_of(after, whole)
        ]
        stages.append(Stage(outward, inward, after, sums[team], team.level == 0))
    return stages
