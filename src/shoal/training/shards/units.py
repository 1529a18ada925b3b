"""What one `run.shard` has made, and all that Shoal needs of FSDP2's private parts.

FSDP2 gathers, prefetches, casts and frees the weights. Its public hook for the reduction does not
say which parameters have a gradient, and is skipped with one shard. So a unit takes the gradients
just before FSDP2 would reduce them, and leaves it none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.distributed.shard_group import ShardGroup
from shoal.training.state.shards import shard_like

Reduce = Callable[["Unit", list[tuple[Tensor, Tensor]]], None]
"""Takes sharded parameters, each with its whole gradient of one micro-batch."""


class Unit:
    """Modules whose parameters are gathered together."""

    def __init__(self, modules: Sequence[Any], number: int, shards: ShardGroup) -> None:
        self.name = f"{type(modules[0]).__name__.removeprefix('FSDP')} (run.shard number {number})"
        self.reduce: Reduce | None = None
        """With none, FSDP2 leaves a gradient that the step's checks then find."""
        self.is_reduced_repeatedly = False
        """A micro-batch has given it several gradients, as with several backward calls."""
        self._module, self._shards = modules[0], shards
        self._group = self._module._get_fsdp_state()._fsdp_param_group
        if self._group:
            self._group.post_backward = functools.partial(self._reduce, self._group.post_backward)
        self._module.set_custom_all_gather(_CheckedAllGather(self.name, shards))
        for module in modules:
            module.register_load_state_dict_pre_hook(self._take_own_rows)

    @property
    def parameters(self) -> list[Tensor]:
        """The sharded ones, whichever the modules hold just now."""
        return [held.sharded_param for held in self._group.fsdp_params] if self._group else []

    def reset(self) -> None:
        """After an exception has left a forward or a backward pass."""
        if self._module._get_fsdp_state()._is_root and hasattr(self._module, "reset_iter_state"):
            self._module.reset_iter_state()

    def _reduce(self, post_backward: Callable[..., None], *arguments: Any) -> None:
        if self.reduce is None:
            post_backward(*arguments)
            return
        gradients = []
        for held in self._group.fsdp_params:
            whole = getattr(held, "_unsharded_param", None)
            if whole is not None and whole.grad is not None:
                gradients.append((held.sharded_param, whole.grad))
                whole.grad = None
        post_backward(*arguments)
        with torch.no_grad():
            self.reduce(self, gradients)

    def _take_own_rows(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """So that ordinary weights load. Of a mapped file, only those rows are read."""
        self._module.reshard()
        has_whole_ones = False
        for name, parameter in module.named_parameters(prefix[:-1], remove_duplicate=False):
            if isinstance(whole := state.get(name), Tensor):
                state[name] = shard_like(whole, parameter)
                has_whole_ones |= state[name] is not whole
        if has_whole_ones:
            self._shards.meet(f"loading the weights of {self.name}")


class _CheckedAllGather:
    """Two blocks have one size, so processes that are at different ones would not notice."""

    def __init__(self, name: str, shards: ShardGroup) -> None:
        self._work, self._shards = f"gathering the weights of {name}", shards

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        self._shards.meet(self._work)
        parts = list(output_tensor.chunk(group.size()))
        if not output_tensor.is_cpu:
            return dist.all_gather(parts, input_tensor, group, async_op)
        # Gloo's own goes through a second buffer of the whole size.
        peers = [peer for peer in range(group.size()) if peer != group.rank()]
        works = [group.recv([parts[peer]], peer, _GATHERING) for peer in peers]
        for work in works + [group.send([input_tensor], peer, _GATHERING) for peer in peers]:
            work.wait()
        return None


_GATHERING = 1
"""A tag, which keeps weights apart from the gradients that are still on their way."""
