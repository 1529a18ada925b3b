"""The accelerator that this build of torch supports, whatever its make."""

import math
import os
from typing import Any

import torch

from shoal.common.job import accelerators
from shoal.errors import ShoalError


class _Backends(dict[str, str]):
    def __missing__(self, device_type: str) -> str:
        raise ShoalError(
            f"replicas cannot exchange tensors on {device_type}, only on {', '.join(self)}; "
            "run one replica, or a plain torch.distributed program"
        )


BACKENDS = _Backends(cpu="gloo", cuda="nccl", xpu="xccl", hpu="hccl")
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


def capacity(device: torch.device) -> float:
    """In bytes. The CPU has no memory of its own to run out of."""
    if device.type == "cpu":
        return math.inf
    return float(torch.get_device_module(device).mem_get_info(device)[1])


def headroom(device: torch.device) -> float:
    """The bytes that would still be free if this process were at its peak."""
    if device.type == "cpu":
        return math.inf
    module = torch.get_device_module(device)
    available = module.mem_get_info(device)[0] + module.memory_reserved(device)
    return max(float(available - module.max_memory_allocated(device)), 0)
