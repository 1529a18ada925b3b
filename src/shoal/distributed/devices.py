"""The accelerator that this build of torch supports, whatever its make."""

from typing import Any

import torch

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
"""The kinds of device that replicas can train on, with torch.distributed's backend for each."""

_BUILT_FOR = torch.accelerator.current_accelerator()


def find_accelerator() -> torch.device | None:
    is_usable = _BUILT_FOR and _BUILT_FOR.type in BACKENDS and torch.accelerator.is_available()
    return _BUILT_FOR if is_usable else None


def accelerator_in_use() -> Any:
    """Its module, such as `torch.cuda`. In a forked child, which must not touch it, None."""
    module = torch.get_device_module(_BUILT_FOR) if _BUILT_FOR else None
    return module if module and module.is_initialized() else None
