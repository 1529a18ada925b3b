"""Keeping a fused optimizer's bits independent of how its tensors are split along their rows.

On a CPU the fused kernels round the values after the last whole vector in another way. So only
parameters whose rows are whole vectors take them. Those are nearly all of a model's values.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_VECTOR = 64
"""A multiple of the number of values in any CPU's."""


def fuse_whole_rows_only(optimizer: Optimizer) -> None:
    """The groups are divided only during a step, so its `state_dict` stays as it was."""
    groups: list[dict[str, Any]] = []

    def divide(*_: Any) -> None:
        groups[:] = optimizer.param_groups
        optimizer.param_groups[:] = [
            group
            | {"params": [p for p in group["params"] if _has_whole_rows(p) is is_fused]}
            | ({} if is_fused else {"fused": None})
            for group in groups
            for is_fused in (True, False)
        ]

    def rejoin(*_: Any) -> None:
        optimizer.param_groups[:] = groups

    vars(optimizer)["fuses_whole_rows_only"] = True
    optimizer.register_step_pre_hook(divide)
    optimizer.register_step_post_hook(rejoin)
    vars(optimizer)["_step_supports_amp_scaling"] = False  # The other kernels cannot unscale.


def _has_whole_rows(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and parameter.shape[1:].numel() % _VECTOR == 0
