"""Hooks on parameters' gradients, which must act as they would on the whole batch."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from shoal.errors import UsageError

_SCALES = (2.0**-8, 2.0**8)


@contextlib.contextmanager
def held_back(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A micro-batch's gradient is not the accumulated one."""
    tables = [hooks for p in parameters if (hooks := p._post_accumulate_grad_hooks)]
    held = [dict(hooks) for hooks in tables]
    for hooks in tables:  # Autograd holds the table itself.
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in zip(tables, held, strict=True):
            hooks.update(contents)


def run_on_the_sum(parameters: Iterable[Tensor]) -> None:
    """Last layer first, as in a backward pass."""
    for parameter in reversed(list(parameters)):
        if parameter._post_accumulate_grad_hooks and parameter.grad is not None:
            with torch.no_grad():
                for hook in list(parameter._post_accumulate_grad_hooks.values()):
                    hook(parameter)


def check_linear(parameters: Mapping[str, Tensor], checked: set[Callable[..., object]]) -> None:
    """For a pass with weights of the script's own, such as token counts. Their sum is known only
    afterwards, so `register_hook` has seen gradients that lack a factor."""
    for name, parameter in parameters.items():
        if not parameter._backward_hooks or parameter.grad is None or parameter.grad.is_sparse:
            continue
        for hook in [hook for hook in parameter._backward_hooks.values() if hook not in checked]:
            checked.add(hook)
            small, large = (_answer(hook, parameter, scale) for scale in _SCALES)
            if not torch.allclose(small, large, rtol=1e-2, atol=0, equal_nan=True):
                raise UsageError(
                    f"a hook on {name} acts by the size of its gradient, which with `weight=` is "
                    "known only after the inner loop; change .grad there, or use "
                    "register_post_accumulate_grad_hook"
                )


def _answer(hook: Callable[..., object], parameter: Tensor, scale: float) -> Tensor:
    gradient = torch.full_like(parameter, scale)
    result = hook(gradient)
    return (result if isinstance(result, Tensor) else gradient) / scale
