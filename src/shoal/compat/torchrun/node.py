"""One node of a torchrun job: an agent in the foreground."""

import asyncio
import contextlib
import os
import secrets
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from shoal.common.control.messages import AgentConfig
from shoal.common.job import output
from shoal.common.job.command import check_command
from shoal.common.network import format_address
from shoal.common.units import plural
from shoal.compat import secret
from shoal.compat.rendezvous import RendezvousDiscovery
from shoal.compat.torchrun import flags
from shoal.compat.torchrun.launch_style import TorchrunLaunchStyle
from shoal.compat.torchrun.translate import translate
from shoal.controlplane.agent.agent import Agent


def run_node(arguments: Sequence[str]) -> int:
    options = flags.parse(arguments)
    job = translate(options)
    spec = job.spec
    assert spec.rendezvous is not None
    check_command(spec.command, spec.working_dir, os.environ)
    if spec.output_dir and output.is_url(spec.output_dir):
        output.open_filesystem(spec.output_dir)
    token = secret.token_for(spec.rendezvous.id) if spec.spans_hosts else secrets.token_hex(32)
    for note in job.notes:
        _say(note)
    if os.environ.get("LOGLEVEL", "").upper() in ("INFO", "DEBUG"):
        _say(
            f"{spec.min_workers} to {plural(spec.max_workers, 'node')}, with {spec.procs} of "
            f"{' '.join(options.command)} on this one; {options.rdzv_backend} rendezvous "
            f"{spec.rendezvous.id} at {format_address(spec.rendezvous.endpoint)}"
        )
    # Set here, since a warm start imports torch before any replica has its own variables.
    os.environ["PYTHONUNBUFFERED"] = "1"
    if spec.procs_per_worker > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    config = AgentConfig(spec, "", token, job.node_rank, 0, None, host=options.local_addr)
    discovery = RendezvousDiscovery(config, is_host=job.is_host, say=_say)
    while True:
        discovery.config = replace(discovery.config, attempt=1 + secrets.randbits(62))
        shutdown = asyncio.run(Agent(discovery, TorchrunLaunchStyle(options, discovery)).run())
        if not shutdown.may_return:
            break
        _say(f"this node {shutdown.reason}, and joins afresh")
    if shutdown.status is None:
        discovery.reflect(shutdown)
    _say(shutdown.status.describe_end() if shutdown.status else f"this node {shutdown.reason}")
    return shutdown.exit_code


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"shoal: {text}", file=sys.stderr, flush=True)
