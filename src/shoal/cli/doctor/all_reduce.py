"""A plain torch.distributed program that times an all-reduce, and checks its sum."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

_MEBIBYTES = 32
_REPEATS = 3


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    size, times = dist.get_world_size(), []
    for _ in range(_REPEATS):
        values = torch.ones(_MEBIBYTES << 18, device=device)
        dist.barrier()
        began_at = time.monotonic()
        dist.all_reduce(values)
        last = values[-1].item()
        times.append(time.monotonic() - began_at)
        if last != size or not torch.equal(values, torch.full_like(values, size)):
            sys.exit("the all-reduce gave a wrong sum")
    if dist.get_rank() == 0:
        rate = _MEBIBYTES / min(times)
        print(f"all-reduce of {_MEBIBYTES} MiB by {size} over {backend}: {rate:.0f} MiB/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
