"""One generation's transports: shared memory where it works, and torch.distributed elsewhere."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence

import torch

from shoal.distributed.abortable import AbortableWork
from shoal.distributed.early_exchange import EarlyExchange
from shoal.distributed.group import Group
from shoal.distributed.layout import Bucket
from shoal.distributed.plan import Plan
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.reduce_scatter import ReduceScatter, make_chunks
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.routes import Hosts, Routes, find_peers, make_routes
from shoal.distributed.shared_memory import Mappings, SharedMemory
from shoal.distributed.topic import Connecting
from shoal.distributed.transport import Transport
from shoal.errors import UsageError

_CPU_CHUNK, _ACCELERATOR_CHUNK = 4 << 20, 64 << 20
_CHOICES = {"SHOAL_TRANSPORT": ("shm", "gloo"), "SHOAL_OVERLAP": ("0", "1")}

logger = logging.getLogger(__name__)


def check_choices() -> None:
    """At the start, and not only once a second replica has come."""
    for variable in _CHOICES:
        _chosen(variable)


def _chosen(variable: str) -> str:
    choice, (first, second) = os.environ.get(variable, "auto").lower(), _CHOICES[variable]
    if choice not in ("auto", first, second):
        raise UsageError(f"{variable} is {choice!r}; it can be auto, {first} or {second}")
    return choice


def wants_overlap(device: torch.device, *, crosses_hosts: bool) -> bool:
    """Within one machine the cores that compute also move the bytes, so nothing can be hidden. On
    an accelerator it must be asked for. There a script that waits for the whole device would also
    wait for a receive, whose peer may have died."""
    choice = _chosen("SHOAL_OVERLAP")
    return choice == "1" or (choice == "auto" and device.type == "cpu" and crosses_hosts)


class Communicator:
    def __init__(self, group: Group, device: torch.device, host: str, mappings: Mappings) -> None:
        """Collective."""
        self.device = device
        self._group, self._mappings = group, mappings
        self._is_cpu = device.type == "cpu"
        self._chunk_bytes = _CPU_CHUNK if self._is_cpu else _ACCELERATOR_CHUNK
        may_share = self._is_cpu and _chosen("SHOAL_TRANSPORT") != "gloo"
        self._shared = SharedMemory(group, mappings, enabled=may_share)
        self._hosts = self._shared.hosts
        self._near: Transport = self._shared
        self._far: Transport | None = None
        self._routes: dict[bool, Routes] = {}
        self._early: EarlyExchange | None = None
        self._early_stream = None if self._is_cpu else torch.Stream(device)
        """One for all passes, since the allocator caches memory for each stream apart."""
        self.overlaps = False
        """Whether `begin_early` may be called. Shared memory alone leaves nothing to hide."""
        if len(self._hosts) > 1:
            machines = _by_address(group.share(host, str))
            wants = wants_overlap(device, crosses_hosts=len(machines) > 1)
            self.overlaps = group.agree(Connecting(), wants, all, (bool, bool))
            # Within a single host, the stages between hosts are the ones that are pipelined.
            is_nested = not self._is_cpu and len(machines) > 1
            self._hosts = machines if is_nested else self._hosts
            peers = find_peers(self._hosts, group.rank)
            self._far = self._shared.signals = ProcessGroupTransport(group, peers, device, host)
            self._near = self._far if is_nested else self._shared
        logger.debug(
            "reaching ranks %s over shared memory, and %s over torch.distributed, %s overlap",
            sorted(self._shared.peers),
            sorted(set(range(group.size)) - self._shared.peers - {group.rank}),
            "with" if self.overlaps else "without",
        )

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The ranks host by host, or none if all share their memory."""
        return tuple(rank for host in self._hosts for rank in host) if self._far else ()

    def begin_early(
        self, reducer: Reducer, buckets: Sequence[Bucket], present: bytes, purpose: int
    ) -> EarlyExchange:
        """Collective, but it does not wait. `purpose` must be the same on all replicas."""
        assert self._far is not None
        rank, routes = self._group.rank, self._routes_for(reducer.plan, sends_ahead=True)
        exchange = ReduceScatter(reducer, rank, routes, (self._near, self._far))
        schedule = routes, buckets, present, self._chunk_bytes
        place = self.device, self._early_stream
        self._early = EarlyExchange(exchange, self._far, place, schedule, rank, purpose)
        return self._early

    def finish_early(self, *, will_write: bool) -> None:
        """Collective. Leaves the sum of its buckets in `reducer.total`, which neighbours may go on
        reading until the vote, unless all say that they `will_write` there."""
        assert self._early is not None
        self._early.finish(self._group.wait)
        self._early = None
        if will_write and self._shared.links_anyone:
            self._group.barrier()

    def reduce(
        self,
        reducer: Reducer,
        names: Sequence[BufferNames],
        present: bytes,
        scale: float,
        *,
        was_padded: bool = False,
    ) -> None:
        """Collective. Leaves `scale` times the sum of all micro-batches in `reducer.total`. If it
        `was_padded`, a replica may have written to its buffers since it gave their names."""
        self._mappings.keep_only({name for of_one in names for name in of_one})
        if not any(present):
            return
        routes = self._routes_for(reducer.plan, sends_ahead=False)
        transports, names = (self._near, self._far), () if self._far else names
        exchange = ReduceScatter(reducer, self._group.rank, routes, transports, names, scale)
        stream = None if self._is_cpu else torch.accelerator.current_stream(self.device)

        def add_up() -> None:
            for bucket in reducer.layout.buckets:
                for chunk in make_chunks(routes, bucket, present, self._chunk_bytes):
                    exchange.push(chunk)
            exchange.add_up()

        def work() -> None:
            with stream or contextlib.nullcontext(), contextlib.closing(exchange):
                add_up()
                exchange.finish()
            if stream:
                stream.synchronize()

        if self._far:
            AbortableWork(work, self.device).result(self._group.wait, lambda: exchange.arrivals)
            return
        if was_padded:
            self._group.barrier()
        with contextlib.closing(exchange):
            add_up()
            self._group.barrier()
            exchange.spread()

    def close(self) -> None:
        if self._early:
            self._early.cancel()
        if self._far:
            self._far.close()

    def _routes_for(self, plan: Plan, *, sends_ahead: bool) -> Routes:
        if sends_ahead not in self._routes or self._routes[sends_ahead].plan is not plan:
            hosts, rank = self._hosts, self._group.rank
            self._routes[sends_ahead] = make_routes(plan, hosts, rank, sends_ahead=sends_ahead)
        return self._routes[sends_ahead]


def _by_address(addresses: list[str]) -> Hosts:
    hosts: dict[str, list[int]] = {}
    for rank, address in enumerate(addresses):
        hosts.setdefault(address, []).append(rank)
    return list(hosts.values())
