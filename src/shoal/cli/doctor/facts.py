"""python -m shoal.cli.doctor.facts prints what matters about this host, as JSON."""

import contextlib
import platform
import shutil
import socket
from importlib import metadata

import msgspec
from msgspec import Struct

from shoal.backends import gpus
from shoal.common import network


class Facts(Struct):
    name: str
    resolves_to: str
    interfaces: dict[str, list[str]]
    versions: dict[str, str]
    gpus: int
    shared_memory: int
    """Bytes free in /dev/shm."""


def gather() -> Facts:
    name, shared_memory = socket.gethostname(), 0
    address = next(iter(network.resolve(name)), "")
    with contextlib.suppress(OSError):
        shared_memory = shutil.disk_usage("/dev/shm").free
    versions = {package: metadata.version(package) for package in ("shoal", "torch", "numpy")}
    versions["Python"] = platform.python_version()
    devices = len(gpus.visible_gpus())
    return Facts(name, address, network.interfaces(), versions, devices, shared_memory)


if __name__ == "__main__":
    print(msgspec.json.encode(gather()).decode())
