"""A loss over the whole global batch, with one micro-batch's activations in memory at a time.

All micro-batches are encoded without gradients, and the loss is differentiated with respect to
those features. Each is then encoded again, with the same draws, and takes its rows of that.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.core.driver import Driver
from shoal.training.state.encoded import Encoded

Encode = Callable[[Any], Sequence[Tensor]]


def backward_global(driver: Driver, encode: Encode, loss_fn: Callable[..., Tensor]) -> None:
    """One whole pass."""

    def encode_without_gradients(batch: Any) -> Encoded:
        with torch.no_grad():
            return Encoded.of(_as_features(encode(batch)), "encode's result")

    def compute_loss(features: list[Tensor]) -> Tensor:
        with driver.draws.keyed("global loss", step.index, step.passes):
            loss = loss_fn(*features)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("backward_global's loss_fn must return the loss, a one-value tensor")
        return loss

    driver.verification.refuse("step.backward_global, whose features it cannot check")
    step, current = driver.open_step, driver.begin_pass(is_a_mean=False)
    encoded = current.gather(encode_without_gradients, only_reads=False)
    gathered = {index: encoded[index].decode(driver.device) for index in sorted(encoded)}
    torch.clear_autocast_cache()  # It holds casts of the weights that lead to no gradient.
    features = _concatenate(list(gathered.values()))
    sizes = [len(part[0]) for part in gathered.values()]
    rows = dict(
        zip(gathered, itertools.pairwise(itertools.accumulate(sizes, initial=0)), strict=True)
    )
    loss, gradients = _differentiate(compute_loss, features)
    current.restore_buffers()
    while True:
        while micro_batch := driver.next_micro_batch():
            own, outputs = slice(*rows[micro_batch.index]), _as_features(encode(micro_batch.data))
            pairs = [
                (output, gradient[own])
                for output, gradient in zip(outputs, gradients, strict=True)
                if output.requires_grad and gradient is not None
            ]
            # Parameters that the loss itself uses get their gradient once, with the first part.
            if (
                own.start == 0
                and (again := compute_loss([f.clone() for f in features])).requires_grad
            ):
                pairs.append((again, torch.ones_like(again)))
            current.check_no_gradients()
            current.attempt.backward_from(pairs, loss, micro_batch.size)
        if driver.commit():
            return


def _as_features(result: Any) -> tuple[Tensor, ...]:
    features = tuple(result) if isinstance(result, tuple | list) else (result,)
    are_rows = all(isinstance(tensor, Tensor) and tensor.ndim for tensor in features)
    if not are_rows or len(set(map(len, features))) != 1:
        raise UsageError(
            "backward_global's encode must return a tuple of tensors, each with a row per sample"
        )
    return features


def _concatenate(parts: list[tuple[Tensor, ...]]) -> list[Tensor]:
    if not parts:
        raise UsageError("every stream is empty; check what open_stream returns")
    shapes = {str([list(tensor.shape[1:]) for tensor in part]) for part in parts}
    if len(shapes) > 1:
        raise UsageError(
            f"backward_global's encode returned rows of the shapes {' and '.join(sorted(shapes))}; "
            "pool or pad them to one shape"
        )
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _differentiate(
    compute_loss: Callable[[list[Tensor]], Tensor], features: list[Tensor]
) -> tuple[Tensor, list[Tensor | None]]:
    leaves = [f.detach().requires_grad_(f.is_floating_point() or f.is_complex()) for f in features]
    loss = compute_loss([leaf.clone() for leaf in leaves])
    if not loss.requires_grad:
        raise UsageError("backward_global's loss_fn returned a loss that has no gradient")
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, allow_unused=True) if wanted else ())
    return loss.detach(), [next(found) if leaf.requires_grad else None for leaf in leaves]
