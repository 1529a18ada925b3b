"""One line on the machine and the library versions, without which no figure means anything."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil


def describe() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    libraries = ", ".join(f"{name} {_version(name)}" for name in ("torch", "torchft", "shoal"))
    return (
        f"{processor}, {cores} cores, {memory:.0f} GiB, CPU only; "
        f"{platform.system()}, Python {platform.python_version()}, {libraries}"
    )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
