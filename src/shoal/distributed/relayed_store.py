"""How the replicas' torch.distributed backends find each other, and who is named if they fail."""

import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from msgspec import Struct

from shoal.distributed.abortable import AbortableWork
from shoal.distributed.group import Group
from shoal.distributed.topic import Connecting
from shoal.distributed.transport import SetupError

_RELAY_INTERVAL = 0.0005


class _News(Struct, array_like=True):
    is_done: bool
    error: str
    is_late: bool
    entries: dict[str, bytes]


class _Summary(Struct, array_like=True):
    """Of everybody's news. The leader makes it, or each round would grow with the size squared."""

    blame: tuple[int, str] | None
    is_done: bool
    entries: dict[str, bytes]


def _blame(news: list[_News], spoke: set[int], patience: float) -> tuple[int, str] | None:
    """One rank at a time, and the leader last, so that somebody is always left to train."""
    if failed := [rank for rank, said in enumerate(news) if said.error]:
        return failed[-1], f"could not connect to the others: {news[failed[-1]].error}"
    waiting = [rank for rank, said in enumerate(news) if not said.is_done]
    if waiting and news[0].is_late:
        silent = [rank for rank in waiting if rank not in spoke]
        return (
            (silent or waiting)[-1],
            f"did not connect to the others within {patience:g} s; check the firewall, and "
            "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME",
        )
    return None


class RelayedStore(dist.Store):  # type: ignore[name-defined, misc]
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

        def sum_up(news: list[_News]) -> _Summary:
            spoke.update(rank for rank, said in enumerate(news) if said.entries)
            entries = {key: value for said in news for key, value in said.entries.items()}
            return _Summary(_blame(news, spoke, patience), all(s.is_done for s in news), entries)

        try:
            while True:
                is_done = connecting.done.wait(_RELAY_INTERVAL)
                with self._changed:
                    unsent, self._unsent = self._unsent, {}
                error = connecting.error if is_done else None
                cause = f"{type(error).__name__}: {error}".partition("\n")[0] if error else ""
                is_late = time.monotonic() - heard_at > patience
                news = _News(is_done, cause[:400], is_late, unsent)
                summary = group.agree(Connecting(), news, sum_up, (_News, _Summary))
                if summary.blame:
                    raise SetupError(*summary.blame)
                if summary.is_done:
                    return
                heard_at = time.monotonic() if summary.entries else heard_at
                with self._changed:
                    self._entries.update(summary.entries)
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
