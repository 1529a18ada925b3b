"""The variables that a replica is started with."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal import network
from shoal.agent.door import INTERFACE_VARIABLES
from shoal.control.messages import (
    REPLICA_VARIABLE,
    AgentConfig,
    Placement,
    ReplicaConfig,
    ReplicaOrder,
)
from shoal.job import output
from shoal.linux import SegmentName


@dataclass(frozen=True)
class Surroundings:
    config: AgentConfig
    index: int
    agent: str
    listen_host: str
    default_output: Path

    def environment(self, slot: int, order: ReplicaOrder, beacon: SegmentName) -> dict[str, str]:
        config, spec, placement = self.config, self.config.spec, order.placement
        output_dir = spec.output_dir or str(self.default_output)
        interfaces = _interfaces(placement) if placement.master else {}
        replica = ReplicaConfig(
            agent=self.agent,
            token=config.token,
            listen_host=self.listen_host,
            device=slot if config.devices is None else 0,
            slot=slot,
            launch=order.launch,
            rank=placement.rank,
            world_size=placement.world_size,
            beacon=beacon,
            output_dir=output_dir,
            local_dir=str(self.default_output) if output.is_url(output_dir) else output_dir,
            output_is_shared=not spec.spans_hosts
            or output.is_shared(output_dir, f"job {spec.name}"),
            provisional=tuple(interfaces),
        )
        env = {
            **os.environ,
            REPLICA_VARIABLE: msgspec.json.encode(replica).decode(),
            "SHOAL_JOB": spec.name,
            "SHOAL_WORKER": spec.worker_name(self.index),
            "PWD": spec.working_dir,
        }
        if config.devices is not None:
            env["CUDA_VISIBLE_DEVICES"] = config.devices[slot] if config.devices else ""
        return env | interfaces | self._as_torchrun(slot, placement)

    def _as_torchrun(self, slot: int, placement: Placement) -> dict[str, str]:
        spec = self.config.spec
        if placement.master is None:
            return {}
        # A torch.distributed program picks its GPU by LOCAL_RANK. So to such a program, a replica
        # that sees only its own is a node by itself.
        is_alone = bool(self.config.devices)
        variables = {
            "RANK": placement.rank,
            "WORLD_SIZE": placement.world_size,
            "LOCAL_RANK": 0 if is_alone else slot,
            "LOCAL_WORLD_SIZE": 1 if is_alone else spec.replicas_per_worker,
            "GROUP_RANK": placement.rank if is_alone else placement.node,
            "GROUP_WORLD_SIZE": placement.world_size if is_alone else placement.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": placement.rank,
            "ROLE_WORLD_SIZE": placement.world_size,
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
    unset = [variable for variable in INTERFACE_VARIABLES if not os.environ.get(variable)]
    # NCCL takes a name for a prefix, unless it starts with "=".
    return {v: f"={name}" if v.startswith("NCCL") else name for v in unset} if name else {}
