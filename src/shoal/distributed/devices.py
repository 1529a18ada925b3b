"""The accelerator that this build of torch supports, whatever its make."""

import os
from typing import Any

import torch

from shoal.common.job import accelerators
from shoal.errors import ShoalError


class _Backends(dict[str, str]):
    def __missing__(self, device_type: str) -> str:
        raise ShoalError(
            f"replicas cannot exchange tensors on {device_type}, only on {' and '.join(self)}; "
            "run one replica, or a plain torch.distributed program"
        )


BACKENDS = _Backends(cpu="gloo", cuda="nccl")
"""The kinds of device between which tensors travel, with torch.distributed's backend for each."""

_BUILT_FOR = torch.accelerator.current_accelerator()


def find_accelerator() -> torch.device | None:
    make = accelerators.installed()
    if not _BUILT_FOR or _BUILT_FOR.type != make.device_type:
        return None
    # No value of their variable hides Intel's devices, so those must be asked for.
    is_given = make.device_type == "cuda" or os.environ.get(make.variable)
    return _BUILT_FOR if is_given and torch.accelerator.is_available() else None


def accelerator_in_use() -> Any:
    """Its module, such as `torch.cuda`. In a forked child, which must not touch it, None."""
    module = torch.get_device_module(_BUILT_FOR) if _BUILT_FOR else None
    return module if module and module.is_initialized() else None
