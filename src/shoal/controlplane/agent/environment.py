"""The variables that a replica is started with."""

import bisect
import itertools
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal.backends import gpus
from shoal.common import nccl, network
from shoal.common.control.messages import (
    REPLICA_VARIABLE,
    AgentConfig,
    Placement,
    ReplicaConfig,
)
from shoal.common.job import aliases, output, payload
from shoal.common.job.spec import CPU_SLOTS_VARIABLE
from shoal.common.job.store import JobFolder
from shoal.common.linux import SegmentName
from shoal.common.spawn import hooks
from shoal.controlplane.agent.probes import INTERFACE_VARIABLES

_RANK_PREFIXES = {"horovodrun": "HOROVOD", "ddlrun": "OMPI_COMM_WORLD"}


@dataclass(frozen=True)
class ReplicaEnvironment:
    config: AgentConfig
    index: int
    agent: str
    default_output: Path

    def environment(
        self,
        slot: int,
        launch: int,
        placement: Placement,
        progress_page: SegmentName,
        traits_page: SegmentName,
    ) -> dict[str, str]:
        """`slot` counts the worker's processes, and `placement` the job's replicas."""
        config, spec = self.config, self.config.spec
        shard = slot % spec.shards
        output_dir = spec.output_dir or str(self.default_output)
        interfaces = _interfaces(placement) if placement.master else {}
        node, local_rank = self._locality(slot)
        replica = ReplicaConfig(
            agent=self.agent,
            token=config.token,
            listen_host=placement.host if placement.is_host_final else spec.coordinator_host(),
            slot=slot,
            launch=launch,
            rank=placement.rank,
            world_size=placement.world_size,
            progress_page=progress_page,
            output_dir=output_dir,
            local_dir=str(self.default_output) if output.is_url(output_dir) else output_dir,
            output_is_shared=not spec.spans_hosts or output.is_shared(output_dir, spec.lock_owner),
            provisional=tuple(interfaces),
            master=placement.master,
            node=node,
            local_rank=local_rank,
            step_timeout=spec.step_timeout,
            least_size=spec.min_workers * spec.replicas_per_worker,
            disk_is_lent=spec.backend == "slurm",
            needs_a_gpu=spec.gpus > 0 and os.environ.get(CPU_SLOTS_VARIABLE) != "1",
            shard=shard,
            shards=spec.shards,
        )
        host = placement.host or network.LOOPBACK
        for_hooks = {"host": host, "is_local": not spec.spans_hosts, "page": traits_page}
        env = {
            # On an interface that has both kinds, NCCL would take IPv4.
            **({"NCCL_SOCKET_FAMILY": "AF_INET6"} if network.is_ipv6(host) else {}),
            **(
                {payload.VARIABLE: str(JobFolder(Path(config.folder)).payload)}
                if spec.has_payload
                else {}
            ),
            **os.environ,
            REPLICA_VARIABLE: msgspec.json.encode(replica).decode(),
            hooks.VARIABLE: msgspec.json.encode(for_hooks).decode(),
            "SHOAL_JOB": spec.name,
            "SHOAL_WORKER": spec.worker_name(self.index),
            "PWD": spec.working_dir,
            **aliases.replica_path(os.environ),
            **(nccl.host_of_a_slurm_job() if spec.backend == "slurm" else {}),
        }
        if config.devices is not None and spec.conventions.gpu_view != "host":
            visible = config.devices[slot : slot + 1] if self._is_alone else config.devices
            env |= gpus.restricted_to(visible)
        return (
            env
            | interfaces
            | self._as_the_tool(local_rank, placement)
            | self._as_torchrun(slot, placement)
        )

    @property
    def _is_alone(self) -> bool:
        """A program picks its GPU by its local rank. So to it, a replica that sees only its own is
        a node by itself. NCCL's fast paths between shards need them to see each other's."""
        spec = self.config.spec
        is_apart = spec.conventions.gpu_view == "replica" and spec.shards == 1
        return bool(self.config.devices) and is_apart

    def _locality(self, slot: int) -> tuple[str, int]:
        """The replica's node, and its local rank there."""
        config = self.config
        if self._is_alone:
            return f"{self.index}:{slot}", 0
        if config.devices or config.local_index is None:
            return f"{self.index}:", slot
        return socket.gethostname(), config.local_index * config.spec.procs_per_worker + slot

    def _as_the_tool(self, local_rank: int, placement: Placement) -> dict[str, str]:
        tool = self.config.spec.conventions.tool
        if tool not in _RANK_PREFIXES:
            return {}
        values: dict[str, object] = {
            "RANK": placement.rank,
            "SIZE": placement.world_size,
            "LOCAL_RANK": local_rank,
        }
        if sizes := self._node_sizes(placement):
            own = bisect.bisect(list(itertools.accumulate(sizes)), placement.rank)
            across = [node for node, size in enumerate(sizes) if size > local_rank]
            if placement.rank - sum(sizes[:own]) == local_rank:  # The ranks lie as expected.
                values["LOCAL_SIZE"] = sizes[own]
                if tool == "horovodrun":
                    values |= {"CROSS_RANK": across.index(own), "CROSS_SIZE": len(across)}
        if tool == "horovodrun":
            values["HOSTNAME"] = socket.gethostname()
        return {f"{_RANK_PREFIXES[tool]}_{name}": str(value) for name, value in values.items()}

    def _node_sizes(self, placement: Placement) -> list[int]:
        """The ranks on each node, in order. Empty where that is only known once they have met."""
        config, spec = self.config, self.config.spec
        if placement.master is None:
            return []
        if config.devices or config.local_index is None:
            return [spec.procs_per_worker] * placement.nodes
        if not spec.spans_hosts:
            return [placement.world_size]
        slots = [host.slots for host in spec.hosts]
        return slots if sum(slots) == placement.world_size and not placement.restarts else []

    def _as_torchrun(self, slot: int, placement: Placement) -> dict[str, str]:
        spec = self.config.spec
        if placement.master is None:
            return {}
        is_alone, size = self._is_alone, placement.world_size * spec.shards
        rank = placement.rank * spec.shards + slot % spec.shards
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": 0 if is_alone else slot,
            "LOCAL_WORLD_SIZE": 1 if is_alone else spec.procs_per_worker,
            "GROUP_RANK": placement.rank if is_alone else placement.node,
            "GROUP_WORLD_SIZE": placement.world_size if is_alone else placement.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "MASTER_ADDR": placement.master[0],
            "MASTER_PORT": placement.master[1],
            "TORCHELASTIC_RUN_ID": spec.rendezvous.id if spec.rendezvous else spec.name,
            "TORCHELASTIC_RESTART_COUNT": placement.restarts,
            "TORCHELASTIC_MAX_RESTARTS": spec.restarts_allowed(uses_shoal=False),
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return {name: str(value) for name, value in variables.items()}


def _interfaces(placement: Placement) -> dict[str, str]:
    """Left alone, gloo uses whatever the host's name resolves to, and NCCL guesses."""
    name = network.interface_of(placement.host)
    unset = [variable for variable in INTERFACE_VARIABLES if not nccl.setting(variable)]
    # NCCL takes a name for a prefix, unless it starts with "=".
    return {v: f"={name}" if v.startswith("NCCL") else name for v in unset} if name else {}
