"""What would make a sharded job's bits depend on the number of its shards."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal.errors import UsageError
from shoal.training.data import seeding
from shoal.training.patching import replaced

_OR_GIVE_UP = "or give up repeatable bits with shoal.join(deterministic=False)"
_PROBE_SHAPE, _PROBE_PARTS, _PROBE_STEPS = (67, 37), (1, 17, 49), 3
"""No part ends on a vector's boundary."""


def check_options(options: Mapping[str, Any], parameters: Iterable[Tensor]) -> None:
    for name in ("mesh", "dp_mesh_dims", "shard_placement_fn"):
        if options.get(name) is not None:
            raise UsageError(
                f"run.shard takes no {name}: it splits each weight by rows, among the --shards "
                "processes of a replica"
            )
    if isinstance(options.get("offload_policy"), CPUOffloadPolicy):
        raise UsageError(
            "run.shard takes no CPUOffloadPolicy: gradients are added up on the device that holds "
            "their weights; give the job more --shards"
        )
    asked = getattr(options.get("mp_policy"), "reduce_dtype", None)
    for parameter in parameters:
        if asked and parameter.requires_grad and asked.itemsize > parameter.itemsize:
            raise UsageError(
                f"gradients are added up in their parameter's type, which is {parameter.dtype} "
                f"and not {asked}; build the model in {asked}, and set param_dtype"
            )


def check_sharded(modules: Mapping[str, nn.Module], shards: int) -> None:
    """Small modules, such as a loss with a temperature, may stay whole beside a sharded model."""
    sizes = {
        name: sum(p.numel() for p in module.parameters() if p.requires_grad)
        for name, module in modules.items()
    }
    name = max(sizes, key=sizes.__getitem__, default="")
    if not (name and any(isinstance(p, DTensor) for p in modules[name].parameters())):
        raise UsageError(
            f"the job has --shards {shards}, and {name or 'the model'} was not given to "
            "run.shard; call that on each block and then on the model, before making the optimizer"
        )


def check_elementwise(name: str, optimizer: Optimizer) -> None:
    """By trial, so that it holds for optimizers and kernels that Shoal has never heard of."""
    for group in optimizer.param_groups:
        sharded = [p for p in group["params"] if isinstance(p, DTensor) and p.requires_grad]
        for dtype, device in {(p.dtype, p.device) for p in sharded}:
            train = functools.partial(_train_a_probe, type(optimizer), group, dtype, device)
            try:
                with seeding.preserved():
                    whole, in_parts = train(_PROBE_SHAPE[:1]), train(_PROBE_PARTS)
                fault = "" if torch.equal(whole, in_parts) else "is not"
            except Exception as error:  # Any optimizer may be here.
                fault = f"cannot be shown to be ({type(error).__name__}: {error})"
            if fault:
                cure = "leave fused=True out" if group.get("fused") else "use AdamW or SGD"
                raise UsageError(
                    f"the update of {name}, a {type(optimizer).__name__}, {fault} the same however "
                    f"a weight is split, so the result would depend on --shards; {cure}, "
                    f"{_OR_GIVE_UP}"
                )


@contextlib.contextmanager
def refusing_stock_clipping() -> Iterator[None]:
    """Its norm is a sum of the shards' own. However a script has imported `clip_grad_norm_`, that
    looks its second half up by name."""

    def refuse(real: Callable[..., Any], parameters: Any, *arguments: Any, **options: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(isinstance(parameter, DTensor) for parameter in parameters):
            raise UsageError(
                "torch's clip_grad_norm_ rounds by the number of shards; use "
                f"run.clip_grad_norm_, {_OR_GIVE_UP}"
            )
        return real(parameters, *arguments, **options)

    refusing = functools.partial(refuse, nn.utils.clip_grads_with_norm_)
    with (
        replaced(nn.utils, clip_grads_with_norm_=refusing),
        replaced(nn.utils.clip_grad, _clip_grads_with_norm_=refusing),
    ):
        yield


def _train_a_probe(
    kind: Callable[..., Optimizer],
    group: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    parts: tuple[int, ...],
) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[Tensor]:
        whole = torch.randn(_PROBE_SHAPE, generator=generator).to(device, dtype)
        return [part.clone() for part in whole.split(list(parts))]

    weights = [nn.Parameter(part) for part in draw()]
    settings = {key: value for key, value in group.items() if key != "param_names"}
    optimizer = kind([settings | {"params": weights, "lr": 0.1}])  # A warm-up begins at 0.
    for _ in range(_PROBE_STEPS):
        for weight, gradient in zip(weights, draw(), strict=True):
            weight.grad = gradient
        optimizer.step()
    return torch.cat([weight.detach() for weight in weights])
