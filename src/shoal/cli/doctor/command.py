"""`shoal doctor`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from shoal.cli.doctor.finding import Finding
from shoal.cli.options import HOST_OPTIONS, with_options
from shoal.cli.placement import DATA_DIR, SLURM_OPTIONS
from shoal.client.request.options import Options
from shoal.errors import UsageError


@click.command
@click.option("--gpus", type=click.IntRange(0), help="GPUs to test on each host.")
@click.option("--on", type=click.Choice(["local", "ssh", "slurm"], case_sensitive=False))
@click.option("--image", help="For --container-runtime: the one to test.")
@with_options((*HOST_OPTIONS, *SLURM_OPTIONS, DATA_DIR))
def doctor(**given: Any) -> int:
    """Check this machine, hosts over ssh, or a Slurm site, ahead of a job.

    Example: shoal doctor --hosts node1,node2 --gpus 4
    """
    has_failed = False
    for finding in _examine(Options(**given)):
        print(f"{finding.verdict:<9}{finding.subject}: {finding.text}", flush=True)
        has_failed |= finding.verdict == "FAILED"
    return int(has_failed)


def _examine(options: Options) -> Iterator[Finding]:
    from shoal.cli.doctor import checks, slurm
    from shoal.client.request.placement import choose_place
    from shoal.common.job.hosts import discover, read_choice

    if (on := choose_place(options, None)) == "slurm":
        return slurm.examine(options)
    listed, script = read_choice(options.hosts, options.hostfile, options.host_discovery_script, 1)
    if script and not (listed := discover(script, 1, os.environ, str(Path.cwd()))):
        raise UsageError(f"{script} prints no host")
    if on == "ssh" and not listed:
        raise UsageError("--on ssh needs --hosts, --hostfile or --host-discovery-script")
    return checks.examine(listed, options.gpus or 0)


COMMANDS = (doctor,)
