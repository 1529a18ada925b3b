"""Ranks that the real torchrun, mpirun or srun started, and how they find rank 0."""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from shoal.common import network
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.network import Address
from shoal.distributed.group import PeerListener
from shoal.distributed.rendezvous.stores import FileStore, PodStore, Store, TorchStore
from shoal.errors import ShoalError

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
    peer_listener: PeerListener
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
    """Rank 0 pins an invitation where all can read it."""
    is_one_host = place.local_size == place.size
    listen_host = network.LOOPBACK if is_one_host or place.rank else _address_of_rank_0(place)
    store: Store
    if place.launcher == "torchrun":
        store = TorchStore(place.rank, place.size, cleanup, is_one_host=is_one_host)
    else:
        pods = None if is_one_host else PodStore.if_in_a_pod(cleanup)
        store = pods or FileStore(place.launcher, place.size, cleanup)
    own_token = os.environ.get(TOKEN_VARIABLE) or (
        store.token if isinstance(store, PodStore) else ""
    )
    if place.rank:
        invitation, hub = _accept(store, own_token, place)
        return Meeting(
            PeerListener(listen_host, own_token or invitation.token), hub, invitation.message
        )
    peer_listener = PeerListener(listen_host, own_token or secrets.token_hex(32))
    is_open = listen_host == network.EVERY_INTERFACE
    hosts = network.outside_addresses() if is_open else [listen_host]
    hosts.sort(key=lambda host: host != network.own_address(os.environ.get("MASTER_ADDR", "")))
    token = "" if own_token else peer_listener.token
    invitation = Invitation(hosts or [network.LOOPBACK], peer_listener.port, token, message)
    store.write(msgspec.json.encode(invitation))
    cleanup.callback(lambda: store)  # Rank 0 may be the store's server.
    return Meeting(peer_listener, (invitation.hosts[0], peer_listener.port), message)


def _address_of_rank_0(place: Place) -> str:
    """Only torchrun says by which address the other hosts reach this one."""
    master = network.own_address(os.environ["MASTER_ADDR"]) if place.launcher == "torchrun" else ""
    return master if master and not network.is_loopback(master) else network.EVERY_INTERFACE


def _accept(store: Store, token: str, place: Place) -> tuple[Invitation, Address]:
    """An invitation may be left over from an earlier run, so only one that is answered counts."""
    deadline = time.monotonic() + TIMEOUT
    trouble = store.cure
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            invitation = msgspec.json.decode(store.read(), type=Invitation)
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
