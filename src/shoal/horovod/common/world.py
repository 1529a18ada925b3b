"""This process's place among the ranks, and how it first finds them."""

import contextlib
import math
import os
import socket
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shoal.common import linux
from shoal.common.control.connection import Wait, wait_at_most
from shoal.common.control.messages import REPLICA_VARIABLE, Assignment, ReplicaConfig
from shoal.common.network import Address
from shoal.common.spawn import hooks
from shoal.distributed.group import Group, PeerListener
from shoal.distributed.rendezvous import static
from shoal.errors import ShoalError, UsageError
from shoal.horovod.collectives.engine import Engine, GroupEngine
from shoal.horovod.collectives.hub import StallLimits

_REDIAL = 0.02
_STALL_WARNING = 60.0
_STALL_LIMIT = 1200.0


class Location(NamedTuple):
    node: str
    """Ranks of one node number their GPUs alike."""
    local_rank: int


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1
    is_homogeneous: bool = True

    @classmethod
    def among(cls, locations: list[Location], rank: int) -> "Ranks":
        own, nodes = locations[rank], [location.node for location in locations]
        across = [
            other
            for other, location in enumerate(locations)
            if location.local_rank == own.local_rank
        ]
        local = own.local_rank, nodes.count(own.node)
        is_even = len(set(Counter(nodes).values())) == 1
        return cls(rank, len(locations), *local, across.index(rank), len(across), is_even)


class World:
    """One for the life of the process, through every `init`, `shutdown` and change of members."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.engine = Engine()
        self.config: ReplicaConfig | None = None
        """Under one of Shoal's agents."""
        self.peer_listener: PeerListener | None = None
        self._leader: Address | None = None
        self._starts = 0
        self._location = Location(socket.gethostname(), 0)
        rank, size, local_size = 0, 1, 1
        # Taken out of the environment, so that a process that the script starts is not a rank.
        if text := os.environ.pop(REPLICA_VARIABLE, None):
            config = self.config = msgspec.json.decode(text, type=ReplicaConfig)
            rank, size, self._leader = config.rank, config.world_size, config.master
            self._location = Location(config.node, config.local_rank)
            port = config.master[1] if config.master and rank == 0 else 0
            self.peer_listener = PeerListener(config.listen_host, config.token, port)
            local_size = config.local_rank + 1
        elif "SHOAL_JOB" not in os.environ and (place := static.find_place()) and place.size > 1:
            meeting = static.meet(place, "", cleanup, _start_timeout())
            rank, size = place.rank, place.size
            self._leader, self.peer_listener = meeting.leader, meeting.peer_listener
            self._location = Location(self._location.node, place.local_rank)
        self.ranks = Ranks(rank, size, self._location.local_rank, local_size)
        """Only a forecast, while this process is a newcomer to an elastic job."""
        self._stall_limits = self._read_stall_limits()
        linux.keep_freed_memory()

    def start(self) -> None:
        """Meet the ranks that were started with this one. A newcomer has none, and until it joins,
        its collectives return its own values."""
        if self._leader is None:
            return
        hooks.report(waits_for_peers=True)
        self._starts += 1
        rank, timeout = self.ranks.rank, _start_timeout()
        assignment = Assignment(self._starts, rank, self.ranks.size, self._leader)
        deadline = time.monotonic() + timeout
        while True:
            try:
                self.form(assignment, wait_at_most(max(deadline - time.monotonic(), _REDIAL)))
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) and time.monotonic() < deadline:
                    time.sleep(_REDIAL)  # Rank 0 is still starting.
                    continue
                raise ShoalError(
                    f"rank {rank} of {assignment.size} did not meet the others ({error}); every "
                    f"rank must call hvd.init() within --start-timeout, {timeout:g} s"
                ) from error
            return

    def form(self, assignment: Assignment, wait: Wait) -> None:
        """Collective. Raises OSError if a member is lost meanwhile."""
        assert assignment.rank is not None and self.peer_listener is not None
        with contextlib.ExitStack() as on_failure:
            stars = []
            for star in range(2):
                channel = replace(assignment, generation=2 * assignment.generation + star)
                stars.append(self.peer_listener.connect(channel, wait))
                for link in stars[-1]:
                    on_failure.callback(link.close)
            group = Group(assignment.rank, assignment.size, stars[0], wait)
            locations = group.share(self._location, Location)
            self.engine = Engine()
            if group.size > 1:
                host = assignment.host or group.local_host
                nodes = [location.node for location in locations]
                self.engine = GroupEngine(group, stars[1], host, nodes, self._stall_limits)
            self.ranks = Ranks.among(locations, group.rank)
            on_failure.pop_all()

    def _read_stall_limits(self) -> StallLimits:
        if os.environ.get("HOROVOD_STALL_CHECK_DISABLE") == "1":
            return StallLimits(0, 0)
        limit = self.config.step_timeout if self.config else _STALL_LIMIT
        return StallLimits(
            seconds_in("HOROVOD_STALL_CHECK_TIME_SECONDS", _STALL_WARNING),
            seconds_in("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", limit),
        )


def seconds_in(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip() or str(default)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"{variable}={text} is not a number of seconds")


def _start_timeout() -> float:
    return seconds_in("HOROVOD_START_TIMEOUT", static.TIMEOUT)
