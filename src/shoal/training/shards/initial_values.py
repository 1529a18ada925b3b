"""Starting a sharded model with values that do not depend on the number of shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shoal.training.state.shards import local, shard_like

_aten = torch.ops.aten
_DRAWS_IN_PLACE = (
    *(_aten.normal_.default, _aten.uniform_.default, _aten.exponential_.default),
    *(_aten.bernoulli_.float, _aten.cauchy_.default, _aten.log_normal_.default),
)
_DRAWS_ALIKE = (
    *(_aten.rand_like.default, _aten.randn_like.default),
    *(_aten.randint_like.default, _aten.randint_like.low_dtype),
)

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters or buffers."""


def whole_tensors(modules: Sequence[nn.Module]) -> Iterator[tuple[Slot, Tensor]]:
    """The parameters and buffers in those modules that are not sharded yet."""
    for part in dict.fromkeys(part for module in modules for part in module.modules()):
        for name, tensor in (part._parameters | part._buffers).items():
            if tensor is not None and not isinstance(tensor, DTensor):
                yield (part, name), tensor


@torch.no_grad()
def materialize(modules: Sequence[nn.Module], device: torch.device) -> list[Slot]:
    """Gives what is on the meta device memory, and its modules' default values. Returns what has
    no such values, and is left as NaN or on that device."""
    slots = [slot for slot, tensor in whole_tensors(modules) if tensor.is_meta]
    resets = {part: _find_reset(part) for part, _ in slots}
    for part, name in slots:
        old = getattr(part, name)
        if old.is_meta and (old.is_floating_point() or resets[part]):
            new = torch.full_like(old, math.nan if old.is_floating_point() else 0, device=device)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
            torch.utils.swap_tensors(old, new)  # In place, so that tied weights stay tied.
    for reset in filter(None, resets.values()):
        reset()
    return list(filter(lacks_values, slots))


def lacks_values(slot: Slot) -> bool:
    tensor = local(getattr(*slot))
    return tensor.is_meta or bool(tensor.isnan().any())


def _draw(operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Tensor:
    """Draws all of a sharded tensor, and keeps this process's rows. PyTorch's own gives values
    that depend on the shards, and on a CPU the same ones to each."""
    sharded: Tensor = arguments[0]
    whole = local(sharded).new_empty(sharded.shape)
    drawn = shard_like(operation(whole, *arguments[1:], **options), sharded)
    if operation in _DRAWS_ALIKE:
        return drawn
    local(sharded).copy_(local(drawn))
    return sharded


HANDLERS = dict.fromkeys((*_DRAWS_IN_PLACE, *_DRAWS_ALIKE), _draw)
"""Of operations on sharded tensors."""


def _find_reset(module: nn.Module) -> Callable[[], None] | None:
    """Attention and Transformer spell it with an underscore."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
