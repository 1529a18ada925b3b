"""The GPUs that this machine lets a job use, found without importing torch."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from shoal.common.job import accelerators
from shoal.common.job.accelerators import AMD, GAUDI, NVIDIA
from shoal.common.job.spec import CPU_SLOTS_VARIABLE
from shoal.common.units import plural
from shoal.errors import UsageError

_COUNT = "import torch; print(torch.accelerator.device_count())"


def visible_gpus(env: Mapping[str, str] = os.environ) -> list[str]:
    """One name per device, as `restricted_to` takes them."""
    make = accelerators.installed()
    chosen = env.get(make.variable)
    if chosen is None and make is AMD and "ROCR_VISIBLE_DEVICES" not in env:
        chosen = env.get(NVIDIA.variable)
    if chosen is not None:
        devices = [device.strip() for device in chosen.split(",")]
        # As in CUDA, the list ends at its first invalid entry; "-1" is the usual way to say none.
        valid = [bool(re.fullmatch(r"\d+(\.\d+)?|(GPU|MIG)-.*", device)) for device in devices]
        return devices[: [*valid, False].index(False)]
    if make is GAUDI:
        modules = _ask(["hl-smi", "-Q", "module_id", "-f", "csv,noheader"], env)
        return sorted(filter(str.isdecimal, modules), key=int)
    if make is NVIDIA:
        count = sum(line.startswith("GPU ") for line in _ask(["nvidia-smi", "-L"], env))
    else:  # Only the runtime knows how it numbers tiles, and what a scheduler has left to it.
        counts = filter(str.isdecimal, _ask([sys.executable, "-P", "-c", _COUNT], env))
        count = int(next(counts, 0))
    return [str(index) for index in range(count)]


def restricted_to(devices: Sequence[str]) -> dict[str, str]:
    """The variables with which a process uses only those."""
    make, listed = accelerators.installed(), ",".join(devices)
    return {NVIDIA.variable: listed, make.variable: listed or make.none}


def _ask(command: list[str], env: Mapping[str, str]) -> list[str]:
    try:
        answer = subprocess.run(
            command, env=env, capture_output=True, text=True, check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in answer.stdout.splitlines()]


def check_enough(available: list[str], workers: int, gpus: int) -> None:
    if workers * gpus > len(available):
        raise UsageError(
            f"{plural(workers, 'worker')} with --gpus {gpus} would take "
            f"{plural(workers * gpus, 'GPU')}, and this machine shows {len(available)}; "
            f"ask for fewer, leave --gpus out, or set {CPU_SLOTS_VARIABLE}=1 to use CPU slots"
        )


if __name__ == "__main__":
    print(*(f"GPU {name}" for name in visible_gpus()), sep="\n")
