"""Ranks that the real torchrun, mpirun or srun started, and how they find rank 0."""

import contextlib
import os
import secrets
import socket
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

_TIME_TO_GATHER = 1800.0
"""A rank may prepare its data before it joins."""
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

    @property
    def is_one_host(self) -> bool:
        return self.local_size == self.size


class Invitation(Struct):
    hosts: list[str]
    port: int
    password: str
    """For the first call, where the ranks share no token. On a store that others can read, it
    only tells runs apart, and each rank brings a proof of its own."""


class _Welcome(Struct):
    leader: Address
    token: str
    message: str
    """From rank 0 to the others."""


@dataclass(frozen=True)
class _Caller:
    connection: Connection
    called: str
    """The address at which it reached rank 0."""
    crosses_hosts: bool


@dataclass(frozen=True)
class Meeting:
    peer_listener: PeerListener
    leader: Address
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


def meet(
    place: Place, message: str, cleanup: contextlib.ExitStack, patience: float = _TIME_TO_GATHER
) -> Meeting:
    """Rank 0 pins an invitation where all can read it, and welcomes them once all have called."""
    with contextlib.ExitStack() as until_met:
        store = _store(place, until_met)
        cleanup.callback(lambda: store)  # Rank 0 may be the store's server.
        token = os.environ.get(TOKEN_VARIABLE, "")
        if isinstance(store, PodStore):
            token = token or store.shared_token()
        if place.rank:
            return _call(store, token, place, patience)
        return _receive(store, token, place, message, until_met, patience)


def _store(place: Place, cleanup: contextlib.ExitStack) -> Store:
    if place.launcher == "torchrun":
        return TorchStore(place.rank, place.size, cleanup, is_one_host=place.is_one_host)
    pods = None if place.is_one_host else PodStore.if_in_a_pod(cleanup)
    return pods or FileStore(place.launcher, place.size, cleanup)


def _receive(
    store: Store,
    token: str,
    place: Place,
    message: str,
    cleanup: contextlib.ExitStack,
    patience: float,
) -> Meeting:
    host = _address_of_rank_0(place)
    listener = cleanup.enter_context(network.listen(host, 0))
    hosts = network.outside_addresses() if host == network.EVERY_INTERFACE else [host]
    hosts.sort(key=lambda host: host != network.own_address(os.environ.get("MASTER_ADDR", "")))
    password = "" if token else secrets.token_hex(32)
    invitation = Invitation(hosts or [network.LOOPBACK], listener.getsockname()[1], password)
    store.write(msgspec.json.encode(invitation))
    callers = _gather(listener, store, token or password, place, cleanup, patience)

    # Callers on this host can reach any of its addresses.
    in_use = {c.called for c in callers if c.crosses_hosts} or {callers[0].called}
    only = in_use.pop() if len(in_use) == 1 else ""
    peer_listener = PeerListener(only or host, token or secrets.token_hex(32))
    for caller in callers:
        leader = only or caller.called, peer_listener.port
        try:
            caller.connection.send(_Welcome(leader, "" if token else peer_listener.token, message))
        except OSError as error:
            raise ShoalError(
                f"a rank of {place.launcher} ended before all had met; see what it printed"
            ) from error
    return Meeting(peer_listener, (only or invitation.hosts[0], peer_listener.port), message)


def _gather(
    listener: socket.socket,
    store: Store,
    token: str,
    place: Place,
    cleanup: contextlib.ExitStack,
    patience: float,
) -> list[_Caller]:
    deadline, callers = time.monotonic() + patience, dict[int, _Caller]()
    while missing := set(range(1, place.size)) - callers.keys():
        if (left := deadline - time.monotonic()) <= 0:
            raise ShoalError(
                f"rank {min(missing)} of {place.launcher} did not call rank 0 within "
                f"{patience:g} s; see what that rank printed"
            )
        listener.settimeout(left)
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_admitted:
            sock = unless_admitted.enter_context(listener.accept()[0])
            connection = Connection(sock, wait_at_most(_DIAL_TIMEOUT))
            connection.admit(token)
            rank, proof = connection.receive(tuple[int, str])
            if rank in missing and (
                not isinstance(store, TorchStore) or store.is_proof(rank, proof)
            ):
                callers[rank] = _Caller(connection, connection.local_host, connection.crosses_hosts)
                cleanup.push(unless_admitted.pop_all())
    return list(callers.values())


def _address_of_rank_0(place: Place) -> str:
    """Only torchrun says beforehand by which address the other hosts reach this one."""
    if place.is_one_host:
        return network.LOOPBACK
    master = network.own_address(os.environ["MASTER_ADDR"]) if place.launcher == "torchrun" else ""
    return master if master and not network.is_loopback(master) else network.EVERY_INTERFACE


def _call(store: Store, token: str, place: Place, patience: float) -> Meeting:
    proof = store.make_proof(place.rank) if isinstance(store, TorchStore) else ""
    with contextlib.closing(_dial(store, token, place)) as connection:
        try:
            connection.wait = wait_at_most(patience)
            connection.send((place.rank, proof))
            welcome: _Welcome = connection.receive(_Welcome)
        except OSError as error:
            raise ShoalError(
                f"rank {place.rank} of {place.launcher} was not let in by rank 0 ({error}); "
                "see what that rank printed"
            ) from error
    return Meeting(
        PeerListener(network.LOOPBACK, token or welcome.token), welcome.leader, welcome.message
    )


def _dial(store: Store, token: str, place: Place) -> Connection:
    """An invitation may be left over from an earlier run, so only one that is answered counts."""
    deadline = time.monotonic() + TIMEOUT
    trouble = store.cure
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            invitation = msgspec.json.decode(store.read(), type=Invitation)
            for address in ((host, invitation.port) for host in invitation.hosts):
                try:
                    wait = wait_at_most(_DIAL_TIMEOUT)
                    return Connection.dial(address, token or invitation.password, wait)
                except OSError as error:
                    trouble = f"{network.format_address(address)} does not let it in ({error})"
        time.sleep(_POLL)
    raise ShoalError(f"rank {place.rank} of {place.launcher} cannot find rank 0: {trouble}")
