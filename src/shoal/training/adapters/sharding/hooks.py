"""FSDP2's hooks, changed so that autograd's graph is that of the plain model.

To learn that a block's backward pass is over, FSDP2 passes the block's inputs through a node of its
own. An input that is used outside the block too then has its gradients added in another order.
Here that node is a *marker* beside the graph, which `backward` takes as one more root. Autograd
runs the newest node first, so it reaches a marker just after the nodes of its block.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors

from shoal.training.adapters.sharding import refusals
from shoal.training.patching import replaced

_TABLES = ("_forward_pre_hooks", "_forward_hooks")


class Hooks:
    def __init__(self, root: Any, blocks: Sequence[Any], device: torch.device) -> None:
        self._root, self._state, self._device = root, root._get_fsdp_state(), device
        self._markers: list[Tensor] = []
        self._depth = 0
        for module in (*blocks, root):
            self._change(module._get_fsdp_state())
        self._state._lazy_init()  # A block that ran first would take itself for the root.

    def watch(self, part: nn.Module) -> None:
        """`part` is in no block, and may be called by itself, as `generate` calls an encoder."""
        part.register_forward_pre_hook(self._enter, prepend=True)
        part.register_forward_hook(self._leave, always_call=True)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """It counts as the root's forward pass, so the weights outside the blocks are whole."""
        backward = functools.partial(self._backward, torch.autograd.backward)
        try:
            self._enter()
            with replaced(torch.autograd, backward=backward):
                yield
        finally:
            self._leave()

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        group = self._state._fsdp_param_group
        if self._depth == 1 or (group and not group.is_unsharded):
            self._state._pre_forward(self._root, (), {})

    def _leave(self, *_: Any) -> None:
        """A change to a weight that stayed gathered would be lost."""
        self._depth -= 1
        if not self._depth:
            self._end_the_forward_pass()
            self._root.reshard()
            self._markers.clear()

    def _end_the_forward_pass(self) -> None:
        if self._state._training_state.name == "FORWARD":
            self._state._post_forward(self._root, (), None)

    def _backward(
        self,
        real: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._end_the_forward_pass()
        markers, self._markers = [*self._markers, self._mark(self._state._pre_backward)], []
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            raise refusals.used_outside()
        if grad_tensors is None or isinstance(grad_tensors, Tensor):
            grad_tensors = [grad_tensors] * len(tensors)
        real([*tensors, *markers], [*grad_tensors, *[None] * len(markers)], *args, **kwargs)

    @torch.enable_grad()
    def _mark(self, hook: Callable[[Tensor], object]) -> Tensor:
        marker = torch.zeros((), device=self._device, requires_grad=True).clone()
        marker.register_hook(hook)
        return marker

    def _change(self, state: Any) -> None:
        group, began_at = state._fsdp_param_group, 0

        def mark_the_start(*inputs: Any) -> Any:
            nonlocal began_at
            if torch.is_grad_enabled() and state is not self._state:
                self._markers.append(self._mark(finish))
                began_at = torch._C._autograd._get_sequence_nr()
            return inputs

        def finish(_: Tensor) -> None:
            if group._training_state.name == "PRE_BACKWARD":
                group.post_backward()

        def hook_the_output(tensor: Tensor) -> Tensor:
            """Not an input that was only handed on, nor a view, which may be written to."""
            base = tensor if tensor._base is None else tensor._base
            if base.grad_fn and base.grad_fn._sequence_nr() >= began_at:
                base.register_hook(state._pre_backward)
            return tensor

        def hook_the_outputs(output: Any) -> Any:
            if torch.is_grad_enabled():
                _apply_to_tensors(hook_the_output, output)
            return output

        state._register_pre_backward_hook = hook_the_outputs
        if group:
            group._register_post_backward_hook = mark_the_start
            for name in ("unshard", "wait_for_unshard"):  # Training needs those tensors later.
                outside = torch.inference_mode(False)(torch.no_grad()(getattr(group, name)))
                setattr(group, name, outside)


@contextlib.contextmanager
def unseen_by_encoder_layers(model: nn.Module) -> Iterator[set[nn.Module]]:
    """In evaluation, torch's layer takes a faster kernel unless it finds a hook. So it is not shown
    those that it gets meanwhile. Yields the layers' own parts, which must get none."""
    layers = [part for part in model.modules() if isinstance(part, nn.TransformerEncoderLayer)]
    before = list(map(_hook_ids, layers))
    yield {part for layer in layers for part in layer.children()}
    for layer, known in zip(layers, before, strict=True):
        hidden = _hook_ids(layer) - known
        vars(layer)["forward"] = functools.partial(_forward_without, hidden, layer, layer.forward)


def _forward_without(
    hidden: set[int], layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    tables = {
        name: {key: hook for key, hook in getattr(layer, name).items() if key not in hidden}
        for name in _TABLES
    }
    with replaced(layer, **tables):
        return forward(*args, **kwargs)


def _hook_ids(layer: nn.Module) -> set[int]:
    return {key for name in _TABLES for key in getattr(layer, name)}
