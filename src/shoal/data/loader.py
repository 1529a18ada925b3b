"""Loading micro-batches. Each is a pure function of its order, so any process may do it."""

import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.multiprocessing  # Makes tensors cross between processes in shared memory.
from torch.utils.data import default_collate

from shoal import linux
from shoal.data import seeding
from shoal.data.batches import map_tensors, to_device
from shoal.data.sources import Cut

_PREFETCH_PER_WORKER = 2


@dataclass(frozen=True)
class Order:
    key: tuple[int | str, ...]
    """Seeds the random draws made in loading."""
    numbers: Sequence[int]
    samples: list[Any] | None
    repeat: int = 0
    """Tells the passes over one step apart. Each gets a fresh copy, which it may change."""

    @classmethod
    def of(
        cls, cut: Cut, size: int, index: int, key: tuple[int | str, ...], repeat: int = 0
    ) -> "Order":
        part = slice(index * size, (index + 1) * size)
        return cls(key, cut.numbers[part], cut.samples and cut.samples[part], repeat)


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate: Callable[[list[Any]], Any] | None

    def load(self, order: Order) -> Any:
        threads = torch.get_num_threads()
        if threads > 1:  # As in a loader process, since the number of threads changes the bits.
            torch.set_num_threads(1)
        try:
            seeding.reseed(*order.key)
            return (self.collate or default_collate)(self._fetch(order))
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def _fetch(self, order: Order) -> list[Any]:
        if order.samples is not None:
            return order.samples
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            samples: list[Any] = fetch_many(list(order.numbers))
            return samples
        return [self.dataset[number] for number in order.numbers]


class Loader:
    def __init__(
        self, recipe: Recipe, workers: int, device: torch.device, warn: Callable[[str], None]
    ) -> None:
        self._recipe, self._workers, self._device, self._warn = recipe, workers, device, warn
        self._pool: ProcessPoolExecutor | None = None
        self._pending: dict[object, Future[Any]] = {}
        self._warned = False

    def get(self, order: Order, upcoming: Iterable[Order]) -> Any:
        """`upcoming` is a forecast. A wrong one, after a resize say, costs only time."""
        if not self._workers:
            return to_device(self._recipe.load(order), self._device)
        try:
            self._prefetch(
                [order, *itertools.islice(upcoming, self._workers * _PREFETCH_PER_WORKER)]
            )
            batch = self._pending.pop((order.key, order.repeat)).result()
        except Exception as error:
            # If the samples are at fault, they fail here too, with a traceback worth reading.
            self.close()
            batch = self._recipe.load(order)
            if not self._warned:
                self._warned = True
                self._warn(f"warning: a loader process failed, and was replaced: {error!r}")
        return to_device(batch, self._device)

    def close(self) -> None:
        if self._pool:
            # They hold nothing of value, and one may be stuck in a read.
            for process in list(self._pool._processes.values()):
                process.kill()
            self._pool.shutdown(wait=False)
        self._pool, self._pending = None, {}

    def _prefetch(self, orders: list[Order]) -> None:
        if self._pool is None:
            context = multiprocessing.get_context("fork")  # Datasets need not be picklable.
            self._pool = ProcessPoolExecutor(
                self._workers, context, _become_loader, (self._recipe, os.getpid())
            )
        known, self._pending = self._pending, {}
        for order in orders:
            name = (order.key, order.repeat)
            self._pending[name] = known.get(name) or self._submit(self._pool, order)

    def _submit(self, pool: ProcessPoolExecutor, order: Order) -> Future[Any]:
        loading = pool.submit(_load, order)
        if self._device.type != "cuda":
            return loading
        pinned: Future[Any] = Future()

        def pin(loaded: Future[Any]) -> None:
            try:
                pinned.set_result(
                    map_tensors(loaded.result(), lambda x: x.pin_memory(), "pin_memory")
                )
            except Exception as error:
                pinned.set_exception(error)

        loading.add_done_callback(pin)
        return pinned


_recipe: Recipe


def _become_loader(recipe: Recipe, parent: int) -> None:
    global _recipe
    _recipe = recipe
    linux.die_with_parent(parent)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # The replica needs its data to finish its step.
    torch.set_num_threads(1)


def _load(order: Order) -> Any:
    return _recipe.load(order)
