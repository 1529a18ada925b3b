"""Replicas that share no memory talk through a private torch.distributed backend."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from shoal.common import network
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.devices import BACKENDS
from shoal.distributed.group import Group
from shoal.distributed.transport import Arrival, Receive, Send, SetupError, reaching_a_peer

_TIMEOUT = timedelta(minutes=10)
"""Only frees an abandoned thread. Replicas are together before they swap, and the coordinator
says who is dead."""

CONNECT_PATIENCE = {"gloo": 60.0, "nccl": 300.0}
"""Seconds without news from any replica."""

_RELAY_INTERVAL = 0.0005
_UNANSWERED_TAG = 99


class _News(Struct, array_like=True):
    is_done: bool
    error: str
    is_late: bool
    entries: dict[str, bytes]


def _blame(news: list[_News], spoke: set[int], patience: float) -> None:
    """One rank at a time, and the leader last, so that somebody is always left to train."""
    if failed := [rank for rank, said in enumerate(news) if said.error]:
        raise SetupError(failed[-1], f"could not connect to the others: {news[failed[-1]].error}")
    waiting = [rank for rank, said in enumerate(news) if not said.is_done]
    if waiting and news[0].is_late:
        silent = [rank for rank in waiting if rank not in spoke]
        raise SetupError(
            (silent or waiting)[-1],
            f"did not connect to the others within {patience:g} s; check the firewall, and "
            "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME",
        )


class _RelayedStore(dist.Store):  # type: ignore[name-defined, misc]
    """A store whose entries travel over the group, so that no open TCPStore has to listen."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[str, bytes] = {}
        self._unsent: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def set(self, key: str, value: Any) -> None:
        with self._changed:
            self._entries[key] = self._unsent[key] = value

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
        if not self.check(keys):
            raise RuntimeError("the group broke while it was connecting")

    def relay(self, group: Group, connecting: AbortableWork[Any], patience: float) -> None:
        """Pass entries round until every replica has finished with them. Raises SetupError."""
        heard_at, spoke = time.monotonic(), set[int]()
        try:
            while True:
                is_done = connecting.done.wait(_RELAY_INTERVAL)
                with self._changed:
                    unsent, self._unsent = self._unsent, {}
                error = connecting.error if is_done else None
                cause = f"{type(error).__name__}: {error}".partition("\n")[0] if error else ""
                is_late = time.monotonic() - heard_at > patience
                news = group.share(_News(is_done, cause[:400], is_late, unsent), _News)
                spoke.update(rank for rank, said in enumerate(news) if said.entries)
                _blame(news, spoke, patience)
                if all(said.is_done for said in news):
                    return
                with self._changed:
                    for said in news:
                        self._entries.update(said.entries)
                        heard_at = time.monotonic() if said.entries else heard_at
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()


class ProcessGroupTransport:
    """Gloo for CPU tensors, NCCL for CUDA ones. `swap` blocks, so it needs an AbortableWork."""

    def __init__(
        self, group: Group, peers: frozenset[int], device: torch.device, host: str
    ) -> None:
        """Collective."""
        self.peers = peers
        self._device, self.name = device, BACKENDS[device.type]
        self.has_channels = self.name == "gloo"  # NCCL ignores tags.
        self._store = _RelayedStore()
        connect = self._connect_nccl if self.name == "nccl" else self._connect_gloo
        abortable = AbortableWork(lambda: connect(group.rank, group.size, host))
        self._store.relay(group, abortable, CONNECT_PATIENCE[self.name])
        self._backend = abortable.result(group.wait)

    def swap(self, sends: list[Send], receives: list[Receive], channel: int = 0) -> Arrival:
        backend, grouped = self._backend, self.name == "nccl"
        if not sends and not receives:
            return list
        inboxes = [self._inbox(receive) for receive in receives]
        with reaching_a_peer(RuntimeError):
            if grouped:  # NCCL deadlocks on a send and a receive that are not issued as one.
                backend._start_coalescing()
            works = [
                backend.recv([inbox.view(torch.uint8)], receive.peer, channel)
                for receive, inbox in zip(receives, inboxes, strict=True)
            ]
            works += [backend.send([s.values.view(torch.uint8)], s.peer, channel) for s in sends]
            if grouped:
                works = [backend._end_coalescing()]

        @reaching_a_peer(RuntimeError)
        def arrival() -> list[Tensor]:
            for work in works:
                work.wait()
            return inboxes

        return arrival

    def close(self) -> None:
        backend, store, peers, device = self._backend, self._store, self.peers, self._device
        del self._backend
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread at exit.
            if self.name == "nccl":
                AbortableWork(lambda: _abort(backend, store, device))
            else:
                AbortableWork(lambda: _hang_up(backend, peers))

    def _inbox(self, receive: Receive) -> Tensor:
        if receive.into is not None:
            return receive.into
        size = receive.piece.stop - receive.piece.start
        return torch.empty(size, dtype=torch.uint8, device=self._device).view(receive.piece.dtype)

    def _connect_gloo(self, rank: int, size: int, host: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.partition(",")[0])]
        else:
            options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = _TIMEOUT, 1
        return gloo(self._store, rank, size, options)

    def _connect_nccl(self, rank: int, size: int, host: str) -> Any:
        # Left to itself, the backend answers a lost peer by killing this process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        os.environ["TORCH_NCCL_PROPAGATE_ERROR"] = "0"
        if interface := network.interface_of(host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        torch.accelerator.set_device_index(self._device)
        torch.cuda.empty_cache()  # NCCL allocates by itself, and torch's cache may hold it all.
        nccl: Callable[..., Any] = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (CUDA builds)
        backend = nccl(self._store, rank, size, _TIMEOUT)
        backend.eager_connect_single_device(self._device)
        return backend


def _abort(backend: Any, _store: _RelayedStore, device: torch.device) -> None:
    """The store must outlive the backend."""
    torch.accelerator.set_device_index(device)  # A new thread would open a context on GPU 0.
    backend.abort()


def _hang_up(backend: Any, peers: frozenset[int]) -> None:
    """Gloo's `abort` ends nothing, but a receive that times out closes all its connections."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1)], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))
