"""What a script may do with a plain model, and not with a sharded one."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shoal.errors import UsageError
from shoal.training.adapters.inspection import names


def check_model(model: nn.Module, *, is_strict: bool) -> None:
    for name, part in model.named_modules(prefix="model"):
        if isinstance(part, FSDPModule):
            raise UsageError(
                f"{name} is sharded already, by the script or for an earlier trainer; give the "
                "trainer a plain model, which it shards when the job has --shards"
            )
        if is_strict and (part._compiled_call_impl or "_orig_mod" in part._modules):
            raise compiled(name)


def check_weights(model: nn.Module, *, is_training: bool) -> None:
    """After a batch."""
    for name, weight in model.named_parameters():
        if isinstance(weight, DTensor) and is_training and weight.grad is not None:
            raise used_outside(name)
        if isinstance(weight, DTensor) and weight._backward_hooks:
            raise UsageError(
                f"{name} is sharded, and its hook would never run; register that before the "
                "trainer first uses the model, and the weight stays whole"
            )


def compiled(name: str) -> UsageError:
    return UsageError(
        f"{name} is compiled, and torch.compile fuses other kernels round sharded blocks, so the "
        "result would depend on --shards; leave it out, or give up repeatable bits with "
        "shoal.join(deterministic=False)"
    )


def check_step(step: Callable[..., Any]) -> None:
    """`step` is the script's own code round a backward pass."""
    if names(step, "grad"):
        raise UsageError(
            f"{step.__qualname__} uses `grad`, and with --shards the weights have no gradient "
            "until the step's are added up; do that just before the optimizer's step"
        )


def used_outside(what: str = "a block's weight") -> UsageError:
    return UsageError(
        f"{what} is used outside its block's forward pass, where it is sharded; use it only there, "
        "or name other blocks in the model's _no_split_modules"
    )


def refuse_to_merge(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("a sharded model cannot merge its adapter; save that, and merge a loaded copy")
