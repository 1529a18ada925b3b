"""Ranks that the real torchrun, mpirun or srun started, and how they find rank 0."""

import contextlib
import hashlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct
from torch.distributed.rendezvous import rendezvous

from shoal import network
from shoal.control.connection import Connection, wait_at_most
from shoal.errors import ShoalError
from shoal.exchange.group import Doorway
from shoal.job.store import home
from shoal.network import Address

TIMEOUT = 300.0
GROUP_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

_POLL = 0.05
_DIAL_TIMEOUT = 3.0
# Innermost first: each of these launchers may run within the next, and inherit its variables.
_LAUNCHERS = {
    "torchrun": GROUP_VARIABLES,
    "mpirun": tuple(f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
_RUN_IDENTITY = (
    *("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    *("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
)


@dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int | None


class Invitation(Struct):
    hosts: list[str]
    port: int
    token: str
    message: str
    """From rank 0 to the others."""


@dataclass(frozen=True)
class Meeting:
    doorway: Doorway
    hub: Address
    message: str


def find_place(env: Mapping[str, str] = os.environ) -> Place | None:
    for launcher, names in _LAUNCHERS.items():
        rank, size, local_rank, local_size = (env.get(name, "") for name in names)
        # Such variables are also set by srun, and by scripts for their own ends.
        proof = {"torchrun": env.get("MASTER_ADDR"), "mpiexec": local_rank}.get(launcher, rank)
        if rank.isdigit() and size.isdigit() and proof:
            local = int(local_size) if local_size.isdigit() else None
            return Place(launcher, int(rank), int(size), int(local_rank or 0), local)
    return None


def meet(place: Place, message: str, cleanup: contextlib.ExitStack) -> Meeting:
    """Rank 0 pins an invitation where all can read it: to torchrun's store, or in SHOAL_HOME."""
    is_one_host = place.local_size == place.size
    listen_host = network.LOOPBACK if is_one_host else network.EVERY_INTERFACE
    board = _StoreBoard(place) if place.launcher == "torchrun" else _FileBoard(place, cleanup)
    own_token = os.environ.get("SHOAL_TOKEN", "")
    if place.rank:
        invitation, hub = _accept(board.read, own_token, place)
        return Meeting(Doorway(listen_host, own_token or invitation.token), hub, invitation.message)
    doorway = Doorway(listen_host, own_token or secrets.token_hex(32))
    hosts = [] if is_one_host else network.outside_addresses()
    hosts.sort(key=lambda host: host != network.own_address(os.environ.get("MASTER_ADDR", "")))
    token = "" if own_token else doorway.token
    invitation = Invitation(hosts or [network.LOOPBACK], doorway.port, token, message)
    board.write(msgspec.json.encode(invitation))
    cleanup.callback(lambda: board)  # Rank 0 may be the store's server.
    return Meeting(doorway, (invitation.hosts[0], doorway.port), message)


def _accept(read: Callable[[], bytes], token: str, place: Place) -> tuple[Invitation, Address]:
    """An invitation may be left over from an earlier run, so only one that is answered counts."""
    deadline = time.monotonic() + TIMEOUT
    trouble = f"it left no word in {home()}; set SHOAL_HOME to a folder that all hosts share"
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            invitation = msgspec.json.decode(read(), type=Invitation)
            for address in ((host, invitation.port) for host in invitation.hosts):
                try:
                    wait = wait_at_most(_DIAL_TIMEOUT)
                    Connection.dial(address, token or invitation.token, wait).close()
                except OSError as error:
                    trouble = f"{network.format_address(address)} does not let it in ({error})"
                else:
                    return invitation, address
        time.sleep(_POLL)
    raise ShoalError(f"rank {place.rank} of {place.launcher} cannot find rank 0: {trouble}")


class _StoreBoard:
    _KEY = "shoal/invitation"

    def __init__(self, place: Place) -> None:
        self._store = next(rendezvous("env://", place.rank, place.size))[0]

    def write(self, invitation: bytes) -> None:
        self._store.set(self._KEY, invitation.decode())

    def read(self) -> bytes:
        return bytes(self._store.get(self._KEY))


class _FileBoard:
    def __init__(self, place: Place, cleanup: contextlib.ExitStack) -> None:
        step = os.environ.get("SLURM_STEP_ID") if place.launcher == "srun" else None
        identity = (*map(os.environ.get, _RUN_IDENTITY), step, place.size, sys.argv)
        self._path = home() / "meetings" / hashlib.sha256(ascii(identity).encode()).hexdigest()
        self._cleanup = cleanup

    def write(self, invitation: bytes) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.write_bytes(invitation)
        self._cleanup.callback(self._path.unlink, missing_ok=True)

    def read(self) -> bytes:
        # Listing the folder makes a network file system forget that the file was absent.
        found = [path for path in self._path.parent.iterdir() if path == self._path]
        return found[0].read_bytes() if found else b""
