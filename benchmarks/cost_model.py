"""What a step costs on a cluster that is not at hand.

Shares, buckets, bytes and messages are counted from Shoal's own plan and routes. Only the time
that each takes is assumed.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from shoal.distributed.layout import Bucket, Layout
from shoal.distributed.plan import make_plan
from shoal.distributed.reduce_scatter import make_chunks
from shoal.distributed.routes import Routes, make_routes

_CHUNK = 64 << 20


@dataclass(frozen=True)
class Cluster:
    hosts: int
    per_host: int
    network: float
    """Bytes per second of a host's link, each way."""
    local: float
    """And of a replica's to its neighbours."""
    latency: float
    """Seconds for each stage of a chunk."""
    message: float
    """Seconds of a replica's CPU for each send and each receive."""
    member: float
    """Seconds of the leader's CPU in a round, for each replica."""


@dataclass(frozen=True)
class Work:
    layers: int
    gradient_bytes: int
    forward: float
    backward: float
    """Both in seconds for a micro-batch."""
    micro_batches: int


@dataclass(frozen=True)
class Cost:
    compute: float
    exchange: float
    """The seconds of it that are not hidden."""
    round: float
    bytes_between_hosts: float
    messages: int
    """That a replica sends and receives."""

    @property
    def step(self) -> float:
        return self.compute + self.exchange + self.round


def predict(cluster: Cluster, work: Work, *, overlaps: bool) -> Cost:
    size, per_host = cluster.hosts * cluster.per_host, cluster.per_host
    hosts = [list(range(first, first + per_host)) for first in range(0, size, per_host)]
    plan = make_plan(work.micro_batches, (1.0,) * size, tuple(range(size)))
    # Hosts whose shares cut the tree alike cost alike, so one of each kind is counted.
    kinds = [tuple(len(plan.nodes[rank]) for rank in host) for host in hosts]
    flows = {
        kind: [
            _flow(make_routes(plan, hosts, rank, sends_ahead=overlaps), rank, per_host)
            for rank in hosts[kinds.index(kind)]
        ]
        for kind in set(kinds)
    }
    totals = {kind: sum(of_a_host, Counter()) for kind, of_a_host in flows.items()}
    routes, buckets = make_routes(plan, hosts, 0, sends_ahead=overlaps), _buckets(work, overlaps)
    chunks = sum(len(make_chunks(routes, b, b"\1" * work.layers, _CHUNK)) for b in buckets)
    messages = chunks * max(flow["messages"] for host in flows.values() for flow in host)

    def on_the_links(out: tuple[str, ...], back: tuple[str, ...]) -> float:
        ways = (sum(total[key] for key in way) for total in totals.values() for way in (out, back))
        return max(ways) * work.gradient_bytes / cluster.network

    local = max(total["local"] for total in totals.values()) / per_host * work.gradient_bytes
    waits = local / cluster.local + 2 * len(routes.stages) * chunks * cluster.latency
    # The CPU issues the next messages while the last ones travel.
    last = max(on_the_links(("out",), ("in",)) + waits, messages * cluster.message)
    micro_batch, exposed = work.forward + work.backward, last
    if overlaps:
        ahead = on_the_links(("out", "out ahead"), ("in", "in ahead")) + waits
        exposed = max(
            last / len(buckets),
            last - work.backward * (1 - 1 / len(buckets)),
            ahead - micro_batch,
        )
    sent = sum(totals[kind]["out"] + totals[kind]["out ahead"] for kind in kinds)
    return Cost(
        max(map(len, plan.shares)) * micro_batch,
        exposed,
        size * cluster.member,
        sent * work.gradient_bytes,
        int(messages),
    )


def ring_step(cluster: Cluster, work: Work) -> float:
    """The best that DDP can do: a ring of hosts with no latency, hidden by the backward pass."""
    size, buckets = cluster.hosts * cluster.per_host, len(_buckets(work, overlaps=True))
    ring = 2 * (cluster.hosts - 1) / cluster.hosts * work.gradient_bytes / cluster.network
    exposed = max(ring / buckets, ring - work.backward * (1 - 1 / buckets))
    return -(-work.micro_batches // size) * (work.forward + work.backward) + exposed


def _buckets(work: Work, overlaps: bool) -> list[Bucket]:
    layer = torch.empty(work.gradient_bytes // work.layers // 4, device="meta")
    layout = Layout([layer] * work.layers, torch.device("cuda"))
    return layout.buckets_in(tuple(range(work.layers))) if overlaps else layout.buckets


def _flow(routes: Routes, rank: int, per_host: int) -> Counter[str]:
    """The gradients that a replica moves in each direction, and its messages in one chunk."""
    flow: dict[str, float] = Counter()

    def note(way: str, peer: int, part: tuple[int, int], count: int) -> None:
        if peer != rank:
            is_local = peer // per_host == rank // per_host
            amount = count * (part[1] - part[0]) / routes.whole
            flow["local" if is_local else way] += amount / 2 if is_local else amount
            flow["messages"] += count

    for stage in routes.stages:
        for links, there, back in ((stage.outward, "out", "in"), (stage.inward, "in", "out")):
            for peer, part, nodes in links:
                note(there, peer, part, len(nodes))
                note(back, peer, part, 1)
    for send_set in routes.send_sets:
        for peer, part in routes.first_team.items():
            note("out ahead", peer, part, rank in send_set)
            note("in ahead", peer, routes.first_team[rank], peer in send_set)
    return flow  # type: ignore[return-value]
