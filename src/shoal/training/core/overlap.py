"""Sending gradients while the last backward pass of a replica's share still runs.

A gradient is copied out when the forecast says that it is final, and stays on its parameter. If it
changes after all, it is stale, and the round sends it again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import xxhash
from torch import Tensor

from shoal.distributed.communicator import Communicator
from shoal.distributed.reducer import Gradients, Reducer
from shoal.distributed.tree import Node
from shoal.training.core.forecast import Forecast, Observation
from shoal.training.state.tensors import raw_bytes

_MOST = 255
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Observer:
    """Counts autograd's additions to each gradient."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._counts: dict[int, int] = {}
        """In the order of their last additions."""

    @contextlib.contextmanager
    def watching(self, on_addition: Callable[[int, int], None] | None) -> Iterator[None]:
        def hook(index: int, _: Tensor) -> None:
            self._counts[index] = count = self._counts.pop(index, 0) + 1
            if on_addition:
                on_addition(index, count)

        handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(hook, index))
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def report(self, stale: set[int], *, with_order: bool) -> Observation:
        counts = bytes(min(self._counts.get(i, 0), _MOST) for i in range(len(self._parameters)))
        return Observation(counts, list(self._counts) if with_order else [], sorted(stale))


class Overlap:
    def __init__(
        self, communicator: Communicator, reducer: Reducer, forecast: Forecast, purpose: int
    ) -> None:
        """Collective, but it does not wait."""
        self.early = forecast.counts
        """Which gradients it sends."""
        self.stale: set[int] = set()
        self._reducer, self._device = reducer, communicator.device
        self._parameters = reducer.layout.parameters
        buckets = reducer.layout.buckets_in(tuple(forecast.order))
        self._unreleased = [set(bucket.spans) for bucket in reversed(buckets)]
        self._stored: set[int] = set()
        self._copied: dict[int, tuple[Tensor, int, Tensor | None]] = {}
        """The gradients on the parameters that are stored, each with its version and checksum."""
        self._streams: set[torch.Stream] = set()
        self._exchange = communicator.begin_early(reducer, buckets, self.early, purpose)

    def send_node(self, node: Node) -> None:
        """One that is whole, and is not the share's last."""
        self._reducer.pad(self.early, node)
        if node in self._exchange.nodes:
            self._note_stream()
            self._release()

    def on_addition(self, collected: Gradients, is_exposed: bool, index: int, count: int) -> None:
        """`collected` is from the micro-batch's earlier backward calls. A gradient `is_exposed` if
        the script runs on before it is collected: a write through `.data` leaves no mark."""
        gradient = self._parameters[index].grad
        if count != self.early[index] or gradient is None or gradient.is_sparse:
            return
        values = gradient.detach().resolve_conj().resolve_neg()
        self._copied[index] = gradient, gradient._version, _checksum(values) if is_exposed else None
        self._store(index, [collected[index], values] if index in collected else [values])

    def check(self) -> None:
        """Before gradients are taken off the parameters."""
        copied, self._copied = self._copied, {}
        checksums = {}
        for index in self._stored:
            gradient = self._parameters[index].grad
            was, version, checksum = copied.get(index, (None, 0, None))
            if gradient is not was or (gradient is not None and gradient._version != version):
                self.stale.add(index)
            elif gradient is not None and checksum is not None:
                checksums[index] = (checksum != _checksum(gradient.detach())).any()
        if checksums:
            have_changed = torch.stack(list(checksums.values())).tolist()
            self.stale.update(
                i for i, changed in zip(checksums, have_changed, strict=True) if changed
            )

    def send_the_rest(self, collected: Gradients) -> None:
        """At the end of the share."""
        for bucket in self._unreleased[::-1]:
            for index in bucket - self._stored:
                self._store(index, [collected[index]] if index in collected else [])

    def _store(self, index: int, terms: list[Tensor]) -> None:
        self._reducer.store_last(index, terms)
        self._stored.add(index)
        self._note_stream()
        while self._unreleased and self._unreleased[-1] <= self._stored:
            self._unreleased.pop()
            self._release()

    def _note_stream(self) -> None:
        if self._device.type != "cpu":
            self._streams.add(torch.accelerator.current_stream(self._device))

    def _release(self) -> None:
        self._exchange.release([stream.record_event() for stream in self._streams])


def _checksum(values: Tensor) -> Tensor:
    """On an accelerator it stays there: the bits' sums along each row and each column, read as
    integers. A single sum would miss a change of sign in a gradient that is symmetric."""
    if values.is_cpu:
        return torch.tensor(xxhash.xxh3_64_intdigest(raw_bytes(values.resolve_neg())) >> 1)
    return _margins(values)


def _margins(values: Tensor) -> Tensor:
    values = values.resolve_conj().resolve_neg()
    real = torch.view_as_real(values) if values.is_complex() else values
    words = real.view(_WORDS[real.itemsize])
    if words.ndim < 2:
        return words.clone()
    rest = tuple(range(1, words.ndim))
    return torch.cat([words.sum(over, dtype=words.dtype).flatten() for over in (0, rest)])
