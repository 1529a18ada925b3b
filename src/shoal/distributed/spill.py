"""Moving partial sums between a device and host memory. They are only ever added on the device.

No copy makes the host wait: each is ordered on the current stream. On the CPU the two memories are
one, and the same copies are made.
"""

import torch
from torch import Tensor


def to_host(values: Tensor) -> Tensor:
    room = torch.empty_like(values, device="cpu", pin_memory=not values.is_cpu)
    return room.copy_(values.detach(), non_blocking=True)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    return values.to(device, non_blocking=True, copy=True)
