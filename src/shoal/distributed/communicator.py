"""One generation's transports: shared memory where it works, and torch.distributed elsewhere."""

import contextlib
import logging
import os
from collections.abc import Sequence

import torch

from shoal.distributed.abortable import AbortableWork
from shoal.distributed.group import Group
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.reduce_scatter import ReduceScatter
from shoal.distributed.reducer import BufferNames, Reducer
from shoal.distributed.shared_memory import Mappings, SharedMemory
from shoal.distributed.transport import Transport
from shoal.errors import UsageError

_CPU_CHUNK, _ACCELERATOR_CHUNK = 4 << 20, 64 << 20

logger = logging.getLogger(__name__)


def wants_shared_memory() -> bool:
    choice = os.environ.get("SHOAL_TRANSPORT", "auto").lower()
    if choice not in ("auto", "shm", "gloo"):
        raise UsageError(f"SHOAL_TRANSPORT is {choice!r}; it can be auto, shm or gloo")
    return choice != "gloo"


class Communicator:
    def __init__(self, group: Group, device: torch.device, host: str, mappings: Mappings) -> None:
        """Collective."""
        self.device = device
        self._group, self._mappings = group, mappings
        enabled = device.type == "cpu" and wants_shared_memory()
        self._near = SharedMemory(group, mappings, enabled=enabled)
        self._far: Transport | None = None
        others = frozenset(range(group.size)) - self._near.peers - {group.rank}
        if not self._near.links_everyone:
            self._far = ProcessGroupTransport(group, others, device, host)
        logger.debug(
            "reaching ranks %s over shared memory, and %s over torch.distributed",
            sorted(self._near.peers),
            sorted(others),
        )

    def reduce(
        self, reducer: Reducer, names: Sequence[BufferNames], present: bytes, scale: float
    ) -> None:
        """Collective. Leaves `scale` times the sum of all micro-batches in `reducer.total`."""
        self._mappings.keep_only({name for of_one in names for name in of_one})
        is_cpu = self.device.type == "cpu"
        chunk = _CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK
        transports = self._near, self._far
        exchange = ReduceScatter(reducer, self._group.rank, names, transports, chunk, scale)
        stream = None if is_cpu else torch.accelerator.current_stream(self.device)

        def work() -> None:
            with stream or contextlib.nullcontext():
                for bucket in reducer.layout.buckets:
                    exchange.push(bucket, present)
                exchange.drain()
            if stream:
                stream.synchronize()

        if self._far:
            AbortableWork(work).result(self._group.wait, lambda: exchange.arrivals)
        else:
            work()
        if self._near.links_anyone:
            self._group.barrier()
            exchange.gather_from_neighbours()

    def close(self) -> None:
        if self._far:
            self._far.close()
