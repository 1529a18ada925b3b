"""Gradients that are reduced in buckets, each as soon as backward has filled it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.horovod.collectives.protocol import Kind, Op
from shoal.horovod.common import basics, calls
from shoal.horovod.common.process_sets import ProcessSet
from shoal.horovod.torch import mpi_ops
from shoal.horovod.torch.compression import Compressor

_BUCKET_BYTES = 16 << 20


@dataclass(frozen=True)
class Settings:
    compression: type[Compressor]
    passes: int
    op: Op
    predivide: float
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def is_local(self) -> bool:
        """A rank outside the process set trains by itself."""
        return self.process_set.included() is False

    def reduce(self, tensors: Sequence[Tensor], labels: Sequence[str]) -> Callable[[], None]:
        """In place. Call the result to wait for it."""
        if self.is_local:
            return lambda: None
        packed = [self.compression.compress(tensor) for tensor in tensors]
        sent, scales = [tensor for tensor, _ in packed], (1 / self.predivide, self.predivide)
        name = f"gradient of {labels[0]}" + f" and {len(labels) - 1} more" * (len(labels) > 1)
        handle = calls.reduce(
            Kind.ALLREDUCE, sent, name, self.op, scales, self.process_set, into=sent, labels=labels
        )

        def wait() -> None:
            for tensor, result, (_, context) in zip(tensors, handle.wait(), packed, strict=True):
                if (plain := self.compression.decompress(result, context)) is not tensor:
                    tensor.copy_(plain)

        return wait


@dataclass(eq=False)
class _Bucket:
    parameters: list[Tensor]
    unfinished: int = 0
    """Parameters whose last backward pass is yet to come."""
    waits: list[Callable[[], None]] = field(default_factory=list)


def into_buckets(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Last layers first, as backward reaches them. Every rank gets the same answer."""
    buckets: list[list[Tensor]] = []
    room = 0
    for parameter in reversed(list(parameters)):
        if room <= 0 or parameter.device != buckets[-1][0].device:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets


class Reducer:
    def __init__(self, names: dict[Tensor, str], settings: Settings) -> None:
        self.settings = settings
        self._names = names
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[Tensor, _Bucket] = {}
        self._passes: dict[Tensor, int] = {}
        self._sparse_dims: dict[Tensor, int] = {}
        """Of the gradients that are sparse, and travel as dense ones."""
        self._engine = basics.world().engine

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Those that are new, and have become trainable."""
        if self.settings.is_local:
            return
        fresh = [p for p in parameters if p.requires_grad and p not in self._bucket_of]
        # Weakly, so that an optimizer which is replaced stops reducing.
        on_gradient = weakref.WeakMethod(self._on_gradient)
        for members in into_buckets(fresh):
            self._buckets.append(_Bucket(members, len(members)))
            for parameter in members:
                self._names.setdefault(parameter, f"parameter {len(self._names)}")
                self._bucket_of[parameter] = self._buckets[-1]
                hook = parameter.register_post_accumulate_grad_hook(
                    lambda p: (method := on_gradient()) and method(p)
                )
                weakref.finalize(self, hook.remove)

    @property
    def is_under_way(self) -> bool:
        self._forget_an_old_group()
        return any(passes >= self.settings.passes for passes in self._passes.values())

    def finish(self) -> None:
        self._forget_an_old_group()
        try:
            for bucket in self._buckets:
                if not bucket.waits:
                    self._send(bucket)
            with torch.no_grad():
                for bucket in self._buckets:
                    for wait in bucket.waits:
                        wait()
                for parameter, dims in self._sparse_dims.items():
                    if parameter.grad is not None:
                        parameter.grad = parameter.grad.to_sparse(dims)
        finally:
            self._reset()

    def _on_gradient(self, parameter: Tensor) -> None:
        self._forget_an_old_group()
        passes = self._passes[parameter] = self._passes.get(parameter, 0) + 1
        if passes > self.settings.passes:
            raise AssertionError(
                f"the gradient of {self._names[parameter]} was computed {passes} times before "
                f"step(), and backward_passes_per_step is {self.settings.passes}; raise that"
            )
        bucket = self._bucket_of[parameter]
        bucket.unfinished -= passes == self.settings.passes
        if not bucket.unfinished:
            self._send(bucket)

    def _send(self, bucket: _Bucket) -> None:
        dense: dict[Tensor, Tensor] = {}
        for parameter in bucket.parameters:
            gradient = parameter.grad
            if gradient is None:  # Another rank may have one.
                gradient = torch.zeros_like(parameter)
                parameter.grad = gradient if parameter.requires_grad else None
            elif gradient.is_sparse and self.settings.sparse_as_dense:
                self._sparse_dims[parameter] = gradient.sparse_dim()
                gradient = parameter.grad = gradient.to_dense()
            else:
                self._sparse_dims.pop(parameter, None)
            if gradient.is_sparse:
                bucket.waits.append(self._send_sparse(parameter, gradient))
            else:
                dense[parameter] = gradient.detach()
        if dense:
            bucket.waits.append(self._send_dense(dense))

    def _send_dense(self, gradients: dict[Tensor, Tensor]) -> Callable[[], None]:
        reduced = self.settings.reduce(
            list(gradients.values()), [self._names[p] for p in gradients]
        )

        def wait() -> None:
            reduced()
            for parameter, gradient in gradients.items():
                # One that the script has replaced meanwhile would differ from rank to rank.
                if parameter.grad is not None and not parameter.grad.is_set_to(gradient):
                    parameter.grad = gradient

        return wait

    def _send_sparse(self, parameter: Tensor, gradient: Tensor) -> Callable[[], None]:
        name, settings = f"gradient of {self._names[parameter]}", self.settings
        wait = mpi_ops.sparse_allreduce_async(gradient, name, settings.op, settings.process_set)
        return lambda: setattr(parameter, "grad", wait())

    def _forget_an_old_group(self) -> None:
        if (engine := basics.world().engine) is not self._engine:
            self._engine = engine
            self._reset()

    def _reset(self) -> None:
        self._passes.clear()
        for bucket in self._buckets:
            bucket.unfinished, bucket.waits = len(bucket.parameters), []
