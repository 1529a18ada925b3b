"""The variables that a replica is started with."""

import os
from pathlib import Path

import msgspec

from shoal.control.messages import REPLICA_VARIABLE, AgentConfig, ReplicaConfig, ReplicaOrder
from shoal.job import output
from shoal.job.store import JobFolder
from shoal.linux import SegmentName


def replica_environment(
    config: AgentConfig, slot: int, order: ReplicaOrder, agent: str, host: str, beacon: SegmentName
) -> dict[str, str]:
    spec, placement = config.spec, order.placement
    own_output = str(JobFolder(Path(config.folder)).output)
    output_dir = spec.output_dir or own_output
    replica = ReplicaConfig(
        agent=agent,
        token=config.token,
        host=host,
        slot=slot,
        launch=order.launch,
        rank=placement.rank,
        world_size=placement.world_size,
        beacon=beacon,
        output_dir=output_dir,
        local_dir=own_output if output.is_url(output_dir) else output_dir,
    )
    own_device = config.devices[slot] if config.devices else ""
    env = {
        **os.environ,
        REPLICA_VARIABLE: msgspec.json.encode(replica).decode(),
        "SHOAL_JOB": spec.name,
        "SHOAL_WORKER": spec.worker_name(config.index),
        "CUDA_VISIBLE_DEVICES": own_device,
        "PWD": spec.working_dir,
    }
    if placement.master is None:
        return env
    # A replica sees only its own GPU, and a torch.distributed program picks one by LOCAL_RANK.
    # So to such a program, each replica with a GPU is a node of its own.
    local_size = 1 if own_device else spec.replicas_per_worker
    as_torchrun = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": slot % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": placement.rank // local_size,
        "GROUP_WORLD_SIZE": placement.world_size // local_size,
        "ROLE_NAME": "default",
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": placement.master[0],
        "MASTER_PORT": placement.master[1],
        "TORCHELASTIC_RUN_ID": spec.name,
        "TORCHELASTIC_RESTART_COUNT": placement.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return (
        {"GLOO_SOCKET_IFNAME": "lo"}
        | env
        | {name: str(value) for name, value in as_torchrun.items()}
    )
