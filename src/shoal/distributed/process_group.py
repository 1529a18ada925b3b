"""Replicas that share no memory talk through a private torch.distributed backend."""

import contextlib
import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.common import nccl, network
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.devices import BACKENDS
from shoal.distributed.group import Group
from shoal.distributed.layout import Piece
from shoal.distributed.relayed_store import RelayedStore
from shoal.distributed.transport import Arrival, Receive, Send, reaching_a_peer

_CONNECT_TIMEOUT = timedelta(minutes=10)
"""Only frees an abandoned thread."""

_SWAP_TIMEOUT = timedelta(days=7)
"""With overlap, a receive waits for as long as its peer computes. The coordinator says who is
dead."""

CONNECT_PATIENCE = {"gloo": 60.0, "nccl": 300.0, "xccl": 300.0, "hccl": 300.0}
"""Seconds without news from any replica."""

_NCCL_SETTINGS = {
    # Left to itself, torch answers a lost peer by killing this process,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    # and first sleeps for four times this long, with a lock that every send needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "25",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}

_POLL_INTERVAL = 0.0001
_CALL_PATIENCE = 1.0
_UNANSWERED_TAG = 99

_torch: Any = dist
"""Each build has only some of the backends' classes."""


class ProcessGroupTransport:
    """Gloo for CPU tensors, and an accelerator's own library for its. With gloo an arrival blocks,
    and with the others `drain` does, so both need an AbortableWork."""

    def __init__(
        self,
        group: Group,
        peers: frozenset[int],
        device: torch.device,
        host: str,
        timeout: timedelta = _SWAP_TIMEOUT,
    ) -> None:
        """Collective."""
        self.peers, self._timeout = peers, timeout
        self._rank, self._device, self.name = group.rank, device, BACKENDS[device.type]
        self.has_channels = self.name == "gloo"  # The others ignore tags.
        self._store = RelayedStore()
        self._backend: Any = None
        self._is_closed, self._calling = False, threading.Lock()
        self._queued: deque[Any] = deque()
        """Work that the device has yet to be seen to finish."""
        connecting = AbortableWork(lambda: self._connect(group.size, host), device)
        try:
            self._store.relay(group, connecting, CONNECT_PATIENCE[self.name])
            connecting.result(group.wait)
        except BaseException:
            self.close()
            raise

    def swap(self, sends: list[Send], receives: list[Receive], channel: int = 0) -> Arrival:
        if not sends and not receives:
            return list
        inboxes = [self._inbox(receive) for receive in receives]
        messages = [(r.peer, self._rank, inbox) for r, inbox in zip(receives, inboxes, strict=True)]
        messages += [(self._rank, send.peer, send.values) for send in sends]
        with reaching_a_peer(RuntimeError), self._calling:
            works = self._post(messages, channel)

        @reaching_a_peer(RuntimeError)
        def arrival() -> list[Tensor]:
            for work in works:
                if self.name == "gloo":
                    work.wait(self._timeout)
                else:
                    work.wait()  # The current stream does, and not this thread.
            if self.name != "gloo":
                self._queued.extend(works)
                self._reap()
            return inboxes

        return arrival

    @reaching_a_peer(RuntimeError)
    def drain(self, on_progress: Callable[[], object]) -> None:
        while self._queued:
            if self._reap():
                on_progress()
            else:
                time.sleep(_POLL_INTERVAL)

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread at exit.
            AbortableWork(self._hang_up if self.name == "gloo" else self._abort, self._device)

    def _post(self, messages: list[tuple[int, int, Tensor]], channel: int) -> list[Any]:
        """Each has its sender and its receiver."""
        backend = self._backend
        self._check_open()
        # On a stream, a send waits for its receive. So they are issued as one group, or else in an
        # order that all replicas share. Torch has no public call for a group on a private backend.
        is_grouped = getattr(backend, "supports_coalescing", False)
        if is_grouped:
            backend._start_coalescing()
        elif self.name != "gloo":
            messages.sort(key=lambda message: message[:2])
        works = [
            backend.send([values.view(torch.uint8)], receiver, channel)
            if sender == self._rank
            else backend.recv([values.view(torch.uint8)], sender, channel)
            for sender, receiver, values in messages
        ]
        return [backend._end_coalescing()] if is_grouped else works

    def _reap(self) -> bool:
        """Whether any work has finished. One that has failed counts as complete, and its `wait`
        raises the communicator's error, of which the device itself would say nothing."""
        before = len(self._queued)
        while self._queued and self._queued[0].is_completed():
            self._queued.popleft().wait()
        self._check_open()  # An abort ends the kernels as if they had succeeded.
        return len(self._queued) < before

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionAbortedError("the group was given up")

    def _inbox(self, receive: Receive) -> Tensor:
        if receive.into is not None:
            return receive.into
        size = receive.piece.stop - receive.piece.start
        return torch.empty(size, dtype=torch.uint8, device=self._device).view(receive.piece.dtype)

    def _connect(self, size: int, host: str) -> None:
        if self.name == "gloo":
            self._backend = self._connect_gloo(size, host)
            return
        connect = {"nccl": self._open_nccl, "xccl": self._open_xccl, "hccl": self._open_hccl}
        self._backend = connect[self.name](size, host)
        self._check_open()
        self._backend.eager_connect_single_device(self._device)
        # A pair's buffers are allocated at its first message. In a step there may be no room.
        mark, peers = torch.zeros(1, dtype=torch.uint8, device=self._device), sorted(self.peers)
        receives = [Receive(peer, None, Piece(0, 1, torch.uint8), None) for peer in peers]
        self.swap([Send(peer, mark) for peer in peers], receives)()
        self.drain(on_progress=lambda: None)

    def _connect_gloo(self, size: int, host: str) -> Any:
        gloo = _torch.ProcessGroupGloo
        options = gloo._Options()
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.partition(",")[0])]
        else:
            options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = _CONNECT_TIMEOUT, 1
        return gloo(self._store, self._rank, size, options)

    def _open_nccl(self, size: int, host: str) -> Any:
        os.environ.update(_NCCL_SETTINGS)
        os.environ.pop("NCCL_COMM_BLOCKING", None)  # It would override the option below.
        if (interface := network.interface_of(host)) and not nccl.setting(nccl.INTERFACE):
            os.environ[nccl.INTERFACE] = f"={interface}"
        torch.cuda.empty_cache()  # NCCL allocates by itself, and torch's cache may hold it all.
        options = _torch.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # No other kind of communicator may be aborted at any time.
        options._timeout = self._timeout
        return _torch.ProcessGroupNCCL(self._store, self._rank, size, options)

    def _open_xccl(self, size: int, _: str) -> Any:
        options = _torch.ProcessGroupXCCL.Options()
        options.global_ranks_in_group, options._timeout = list(range(size)), self._timeout
        return _torch.ProcessGroupXCCL(self._store, self._rank, size, options)

    def _open_hccl(self, size: int, _: str) -> Any:
        """Gaudi's package registers it with torch, as a plug-in."""
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
        create, is_extended = _torch.Backend._plugins["HCCL"]
        if not is_extended:
            return create(self._store, self._rank, size, self._timeout)
        options = _torch.distributed_c10d._DistributedBackendOptions()
        options.store, options.group_rank, options.group_size = self._store, self._rank, size
        options.timeout, options.group_id = self._timeout, "shoal"
        options.global_ranks_in_group = list(range(size))
        return create(options, None)

    def _abort(self) -> None:
        """NCCL asks that no other call be under way. One that takes long waits for a lost peer, and
        only the abort ends it."""
        if self._calling.acquire(timeout=_CALL_PATIENCE):
            self._calling.release()
        if backend := self._backend:
            self._backend = None  # It goes here, and before its store.
            backend.abort()

    def _hang_up(self) -> None:
        """Gloo's `abort` ends nothing, but a receive that times out closes all its connections."""
        backend, self._backend = self._backend, None
        for peer in self.peers if backend else ():
            with contextlib.suppress(RuntimeError):
                work = backend.recv([torch.empty(1)], peer, _UNANSWERED_TAG)
                work.wait(timedelta(milliseconds=1))
