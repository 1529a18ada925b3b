"""The way that partial sums take: folded within each host first, and then once over the network.

A slice's *owner* is the replica that adds it up. On every other host one replica is its *carrier*,
which sends the owner that host's part, and takes the total back.
"""

from dataclasses import dataclass

from shoal.distributed import tree
from shoal.distributed.plan import Plan
from shoal.distributed.tree import Node

Hosts = list[list[int]]
"""The ranks on each host."""

Wave = dict[int, Node]
"""By rank, a node that it has finished after the same number of micro-batches as the others."""


@dataclass(frozen=True)
class Routes:
    plan: Plan
    hosts: Hosts
    host_of: dict[int, int]
    sums: list[list[Node]]
    """By host, the subtrees that its carriers send."""
    waves: list[Wave]
    """Nodes that their holders send to other hosts themselves, while they compute the next."""

    def carrier(self, host: int, owner: int) -> int:
        ranks = self.hosts[host]
        return owner if self.host_of[owner] == host else ranks[owner % len(ranks)]


def make_routes(plan: Plan, hosts: Hosts, *, sends_ahead: bool) -> Routes:
    host_of = {rank: host for host, ranks in enumerate(hosts) for rank in ranks}
    sums = [tree.join(plan.root, {n for r in ranks for n in plan.nodes[r]}) for ranks in hosts]
    waves: dict[int, Wave] = {}
    for rank, nodes in enumerate(plan.nodes if sends_ahead and len(hosts) > 1 else ()):
        for node in nodes[:-1]:
            if node in sums[host_of[rank]]:  # No neighbour has anything to add to it.
                sums[host_of[rank]].remove(node)
                waves.setdefault(node[1] - plan.shares[rank].start, {})[rank] = node
    return Routes(plan, hosts, host_of, sums, [waves[done] for done in sorted(waves)])
