"""Who started this process: an agent of Shoal's, another launcher, or nobody."""

import contextlib
import faulthandler
import os
import secrets
import socket
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch

from shoal.common.control.connection import wait_at_most
from shoal.common.control.messages import (
    QUIET_STACK_SIGNAL,
    REPLICA_VARIABLE,
    STACK_SIGNAL,
    Assignment,
    Failure,
    Phase,
    ReplicaConfig,
)
from shoal.common.job import output
from shoal.common.job.spec import CPU_SLOTS_VARIABLE
from shoal.common.network import EVERY_INTERFACE, LOOPBACK
from shoal.distributed.devices import find_accelerator
from shoal.distributed.group import PeerListener
from shoal.distributed.rendezvous import static
from shoal.distributed.shard_group import ShardGroup
from shoal.errors import ShoalError
from shoal.training.outputs import Outputs
from shoal.training.replica.link import AgentLink, FixedLink, Link

OUTPUT_VARIABLE = "SHOAL_OUTPUT_DIR"


@dataclass(frozen=True)
class Origin:
    link: Link
    peer_listener: PeerListener | None
    outputs: Outputs
    forecast: tuple[int, int]
    """The rank and size, until this replica joins a group."""
    device: torch.device
    shards: ShardGroup = field(default_factory=ShardGroup)
    savers: ShardGroup = field(default_factory=ShardGroup)
    """The same processes, for the threads that write checkpoints."""

    @property
    def must_claim_output(self) -> bool:
        """Under an agent, the coordinator has."""
        is_first = not isinstance(self.link, AgentLink) and self.forecast[0] == 0
        return is_first and bool(os.environ.get(OUTPUT_VARIABLE))


def find_origin(cleanup: contextlib.ExitStack) -> Origin:
    # Taken out of the environment, so that a process that the script starts is not a replica.
    if text := os.environ.pop(REPLICA_VARIABLE, None):
        return _under_an_agent(msgspec.json.decode(text, type=ReplicaConfig))
    place = None if "SHOAL_JOB" in os.environ else static.find_place()
    if place is None or place.size == 1:
        link = Link()
        return Origin(link, None, _outputs(_own_location(), link), (0, 1), _device(0))
    meeting = static.meet(place, _own_location(), cleanup)
    _forget(*static.GROUP_VARIABLES)
    link = FixedLink(place, meeting.leader)
    forecast, device = (place.rank, place.size), _device(place.local_rank)
    return Origin(link, meeting.peer_listener, _outputs(meeting.message, link), forecast, device)


def _under_an_agent(config: ReplicaConfig) -> Origin:
    link = AgentLink(config)
    peer_listener = PeerListener(config.listen_host, config.token)
    faulthandler.register(STACK_SIGNAL, 2, all_threads=False)
    stack_file = tempfile.TemporaryFile("ab", buffering=0)  # noqa: SIM115 (faulthandler keeps it)
    faulthandler.register(QUIET_STACK_SIGNAL, stack_file, all_threads=False)
    try:
        if config.disk_is_lent and not config.output_is_shared:
            raise ShoalError(
                f"{socket.gethostname()} does not share the output folder {config.output_dir}, so "
                "the results would go with its allocation; give a shared --output-dir, or a URL"
            )
        device = _device(config.local_rank, needs_a_gpu=config.needs_a_gpu or _is_shown_a_gpu())
    except ShoalError as error:
        link.publish(phase=Phase.GONE, failure=Failure(str(error), "", "", fatal=True))
        link.close()
        sys.exit(f"shoal: {error}")
    link.publish(
        pid=os.getpid(),
        port=peer_listener.port,
        stack_file=stack_file.fileno(),
        shares_output=config.output_is_shared,
        is_on_a_gpu=device.type != "cpu",
    )
    _forget(*static.GROUP_VARIABLES, *config.provisional)
    if not config.output_is_shared and config.slot == 0:
        link.note(
            f"{socket.gethostname()} does not share the job's output folder, and when it leads, "
            f"writes to its own {config.output_dir}; the job resumes only with the host that has "
            "its furthest checkpoint"
        )
    is_at_hand = config.output_is_shared and not output.is_url(config.output_dir)
    outputs = Outputs(config.output_dir, Path(config.local_dir), link, writes_metrics=is_at_hand)
    groups = (_meet_the_shards(config, link, peer_listener, number) for number in (-2, -1))
    return Origin(link, peer_listener, outputs, (config.rank, config.world_size), device, *groups)


def _meet_the_shards(
    config: ReplicaConfig, link: Link, listener: PeerListener, generation: int
) -> ShardGroup:
    """They connect as the replicas of a generation do, under a number before all real ones."""
    if config.shards == 1:
        return ShardGroup()
    host = LOOPBACK if config.listen_host == EVERY_INTERFACE else config.listen_host
    place = Assignment(
        generation, config.shard, config.shards, (host, link.wait_for_introduction().port)
    )
    return ShardGroup(config.shard, config.shards, listener.connect(place, wait_at_most(None)))


def _forget(*variables: str) -> None:
    """Libraries would take them for a fixed group, and shard their data or models by them."""
    for name in variables:
        os.environ.pop(name, None)


def _device(index: int, *, needs_a_gpu: bool = False) -> torch.device:
    if accelerator := find_accelerator():
        return torch.device(accelerator.type, index % torch.accelerator.device_count())
    if not needs_a_gpu:
        return torch.device("cpu")
    cause = (
        "it finds no working GPU or driver; check `nvidia-smi` there"
        if torch.accelerator.current_accelerator()
        else f"{torch.__version__} is a build without CUDA; install one with CUDA"
    )
    raise ShoalError(
        f"a replica on {socket.gethostname()} was given a GPU that torch cannot use: {cause}, or "
        "give the job no GPUs"
    )


def _is_shown_a_gpu() -> bool:
    """Under `shoal torchrun`, the user or a scheduler gives GPUs out."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    is_real = os.environ.get(CPU_SLOTS_VARIABLE) != "1"
    return is_real and (shown[:1].isdigit() or shown.startswith(("GPU-", "MIG-")))


def _own_location() -> str:
    if chosen := os.environ.get(OUTPUT_VARIABLE):
        return output.normalize(chosen)
    # A folder of its own, or running a script twice would resume the first run.
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return str(Path("shoal-output", f"{Path(sys.argv[0]).stem or 'run'}-{stamp}").absolute())


def _outputs(location: str, link: Link) -> Outputs:
    local = tempfile.mkdtemp(prefix="shoal-output-") if output.is_url(location) else location
    return Outputs(location, Path(local), link, writes_metrics=True)
