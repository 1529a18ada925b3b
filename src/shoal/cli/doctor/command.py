"""`shoal doctor`."""

import os
from pathlib import Path

import click

from shoal.cli.options import HOST_OPTIONS, with_options
from shoal.errors import UsageError


@click.command
@click.option("--gpus", default=0, type=click.IntRange(0), help="GPUs to test on each host.")
@with_options(HOST_OPTIONS)
def doctor(
    gpus: int, hosts: str | None, hostfile: str | None, host_discovery_script: str | None
) -> int:
    """Check this machine, or hosts over ssh: names, versions, devices, ports and bandwidth.

    Example: shoal doctor --hosts node1,node2 --gpus 4
    """
    from shoal.cli.doctor.checks import examine
    from shoal.common.job.hosts import discover, read_choice

    listed, script = read_choice(hosts, hostfile, host_discovery_script, 1)
    if script and not (listed := discover(script, 1, os.environ, str(Path.cwd()))):
        raise UsageError(f"{script} prints no host")
    has_failed = False
    for finding in examine(listed, gpus):
        print(f"{finding.verdict:<9}{finding.subject}: {finding.text}", flush=True)
        has_failed |= finding.verdict == "FAILED"
    return int(has_failed)


COMMANDS = (doctor,)
