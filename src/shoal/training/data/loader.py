"""Loading micro-batches. Each is a pure function of its request, so any process may do it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from shoal.training.data import batches, seeding
from shoal.training.data.batches import Digest, map_tensors
from shoal.training.data.generators import Generators
from shoal.training.data.inputs import Data
from shoal.training.data.parts import Part
from shoal.training.data.pool import Pool
from shoal.training.data.samplers import key_of

_PREFETCH_PER_WORKER = 2


@dataclass(frozen=True)
class LoadRequest:
    key: tuple[int | str, ...]
    """Seeds the random draws made in loading."""
    part: Part
    repeat: int = 0
    """Tells the passes over one step apart. Each gets a fresh copy, which it may change."""


class Fetcher:
    def __init__(self, data: Data) -> None:
        self.dataset, self._collate, self._is_prebatched = (
            data.dataset,
            data.collate,
            data.is_prebatched,
        )
        self._generators = Generators()
        self._is_new = True

    def load(self, request: LoadRequest) -> Any:
        generators, roots = self._generators, {"data": (self.dataset, self._collate)}
        if self._is_new:
            generators.search(roots)
        while True:  # Whichever load first shows that a generator advances is done again.
            known = len(generators), len(generators.advancing)
            batch = self._load(request, generators)
            if self._is_new:  # Some are made on first use.
                self._is_new = False
                generators.search(roots)
            if (len(generators), len(generators.advancing)) == known:
                return batch

    def digest(self, request: LoadRequest, after: LoadRequest | None) -> Digest:
        if after:
            self.load(after)
        found = batches.digest(self.load(request))
        return found._replace(is_plain=False) if self._generators.advancing else found

    def _load(self, request: LoadRequest, generators: Generators) -> Any:
        threads = torch.get_num_threads()
        if threads > 1:  # As in a loader process, since the number of threads changes the bits.
            torch.set_num_threads(1)
        try:
            with generators.preserved():
                seeding.reseed(*request.key)
                generators.reseed(*request.key, only=generators.advancing)
                return (self._collate or default_collate)(self._fetch(request.part))
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def _fetch(self, part: Part) -> Any:
        if (samples := part.samples) is not None:
            # They may be loaded again.
            samples = list(map(batches.private_copy, samples)) if self._collate else samples
            return samples[0] if self._is_prebatched else samples
        if self._is_prebatched:
            return self.dataset[key_of(part)]
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(list(part.keys))
        return [self.dataset[key] for key in part.keys]


class Loader:
    def __init__(
        self, fetcher: Fetcher, workers: int, device: torch.device, warn: Callable[[str], None]
    ) -> None:
        self._fetcher, self._workers, self._device, self._warn = fetcher, workers, device, warn
        self._pool: Pool | None = None
        self._pending: dict[object, Future[Any]] = {}
        self._warned = False

    def get(self, request: LoadRequest, upcoming: Iterable[LoadRequest]) -> Any:
        """`upcoming` is a forecast. A wrong one, after a resize say, costs only time."""
        if not self._workers:
            return self._fetcher.load(request)
        try:
            self._prefetch(
                [request, *itertools.islice(upcoming, self._workers * _PREFETCH_PER_WORKER)]
            )
            return self._pending.pop((request.key, request.repeat)).result()
        except Exception as error:
            # If the samples are at fault, they fail here too, with a traceback worth reading.
            self.close()
            batch = self._fetcher.load(request)
            if not self._warned:
                self._warned = True
                self._warn(f"warning: a loader process failed, and was replaced: {error!r}")
            return batch

    def digest(self, request: LoadRequest, after: LoadRequest | None = None) -> Digest:
        """Loads afresh. With loader processes it does so in a new one, so that what a dataset
        opens on first use is not inherited by the others."""
        if self._workers:
            pool = self._start(1)
            try:
                with contextlib.suppress(Exception):  # As in `get`.
                    return pool.submit(_digest, request, after).result()
            finally:
                pool.stop()
        return self._fetcher.digest(request, after)

    def close(self) -> None:
        if self._pool:
            self._pool.stop()
        self._pool, self._pending = None, {}

    def _start(self, workers: int) -> Pool:
        return Pool(workers, functools.partial(_adopt, self._fetcher))

    def _prefetch(self, requests: list[LoadRequest]) -> None:
        if self._pool is None:
            self._pool = self._start(self._workers)
        known, self._pending = self._pending, {}
        for request in requests:
            name = (request.key, request.repeat)
            self._pending[name] = known.get(name) or self._submit(self._pool, request)

    def _submit(self, pool: Pool, request: LoadRequest) -> Future[Any]:
        loading = pool.submit(_load, request)
        if self._device.type == "cpu":
            return loading
        pinned: Future[Any] = Future()

        def pin(loaded: Future[Any]) -> None:
            try:
                torch.accelerator.set_device_index(self._device)  # A thread begins on device 0.
                pinned.set_result(
                    map_tensors(loaded.result(), lambda x: x.pin_memory(), "pin_memory")
                )
            except Exception as error:
                pinned.set_exception(error)

        loading.add_done_callback(pin)
        return pinned


_fetcher: Fetcher
"""In a loader process."""


def _adopt(fetcher: Fetcher) -> None:
    global _fetcher
    _fetcher = fetcher


def _digest(request: LoadRequest, after: LoadRequest | None) -> Digest:
    return _fetcher.digest(request, after)


def _load(request: LoadRequest) -> Any:
    return _fetcher.load(request)
