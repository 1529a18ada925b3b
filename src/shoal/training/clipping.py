"""A gradient's norm whose bits do not depend on how its tensors are split along their rows.

Each row is rounded to a grid on which its sum of squares is exact, and so the same in any order
and beside any other rows. The rows' sums are then added as one vector.
"""

import functools
from collections.abc import Callable, Iterable
from numbers import Real

import torch
from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.training.state.shards import local

_EXACT_BITS = 53
_VALUES_AT_ONCE = 1 << 17
_ON_AN_ACCELERATOR = 1 << 24


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    join_rows: Callable[[list[Tensor], list[Tensor]], list[Tensor]] = lambda _, own: own,
) -> Tensor:
    """`join_rows` adds the sums of the rows that other processes hold of those parameters."""
    if isinstance(parameters, nn.Module) or not isinstance(max_norm, Real | Tensor) or max_norm < 0:
        raise UsageError("run.clip_grad_norm_ takes model.parameters(), and a norm of at least 0")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    parameters = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [local(p.grad) for p in parameters if p.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    by_row = join_rows(parameters, list(map(row_squares, gradients)))
    # Sorted, since the parameters may come from a set.
    squares = torch.stack([rows.sum() for rows in by_row]).sort().values
    dtype = functools.reduce(torch.promote_types, {g.dtype.to_real() for g in gradients})
    norm = squares.sum().sqrt().to(torch.promote_types(dtype, torch.float32))
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_([g._values() if g.is_sparse else g for g in gradients], factor)
    return norm


def row_squares(tensor: Tensor) -> Tensor:
    """The sum of squares of each row, in float64."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.ndim < 2 or not tensor.numel():
        return tensor.flatten().double().square()
    width = tensor[0].numel()
    bits = (_EXACT_BITS - width.bit_length()) // 2
    at_once = _VALUES_AT_ONCE if tensor.is_cpu else _ON_AN_ACCELERATOR
    sums = []
    for chunk in tensor.split(max(at_once // width, 1)):
        rows = chunk.flatten(1)
        largest = torch.maximum(rows.amax(1), -rows.amin(1)).double()
        rows = rows.to(torch.float64, copy=True)
        unit = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - bits)
        sums.append(rows.div_(unit[:, None]).round_().square_().sum(1) * unit.square())
    return torch.cat(sums)
