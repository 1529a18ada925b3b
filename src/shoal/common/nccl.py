"""NCCL's settings, as it will read them itself. Shoal's defaults must not hide a site's."""

import contextlib
import os
import socket
from pathlib import Path

INTERFACE, HOST_ID = "NCCL_SOCKET_IFNAME", "NCCL_HOSTID"
_SITE_FILE = Path("/etc/nccl.conf")


def setting(name: str) -> str:
    """From the environment, the user's file or the site's. Empty if none of them has it."""
    if value := os.environ.get(name):
        return value
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    for path in (Path(own), _SITE_FILE):
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return line.partition("=")[2]
    return ""


def host_of_a_slurm_job() -> dict[str, str]:
    """Two jobs on a node cannot open each other's GPUs, so NCCL must take them for two hosts."""
    job = os.environ.get("SLURM_JOB_ID")
    return {HOST_ID: f"{socket.gethostname()}-{job}"} if job and not setting(HOST_ID) else {}
