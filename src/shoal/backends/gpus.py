"""The GPUs that this machine lets a job use, found without importing torch."""

import os
import subprocess
from collections.abc import Mapping

from shoal.common.job.spec import CPU_SLOTS_VARIABLE
from shoal.common.units import plural
from shoal.errors import UsageError

"""With 1, each GPU that a job asks for is a process on the CPU."""


def visible_gpus(env: Mapping[str, str] = os.environ) -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, one per device."""
    if (chosen := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = [device.strip() for device in chosen.split(",")]
        # As in CUDA, the list ends at its first invalid entry; "-1" is the usual way to say none.
        valid = [device.isdigit() or device.startswith(("GPU-", "MIG-")) for device in devices]
        return devices[: [*valid, False].index(False)]
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], env=env, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(index) for index in range(count)]


def check_enough(available: list[str], workers: int, gpus: int) -> None:
    if workers * gpus > len(available):
        raise UsageError(
            f"{plural(workers, 'worker')} with --gpus {gpus} would take "
            f"{plural(workers * gpus, 'GPU')}, and this machine shows {len(available)}; "
            f"ask for fewer, leave --gpus out, or set {CPU_SLOTS_VARIABLE}=1 to use CPU slots"
        )
