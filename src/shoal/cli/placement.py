"""From the options of `run` and `submit` to where a job's workers go, and how many there are."""

import math
import os
import re
from pathlib import Path
from typing import Any

import click

from shoal.backends.gpus import CPU_SLOTS_VARIABLE
from shoal.cli.options import HOST_OPTIONS, read_hosts
from shoal.errors import UsageError
from shoal.job.spec import Slurm
from shoal.units import parse_duration

_SBATCH_FLAGS = ("partition", "account", "qos", "time", "gres", "constraint")
_PREEMPTIBLE_FLAGS = ("partition", "qos")
_SHOALS_OWN = re.compile(
    r"--(job-name|output|error|ntasks|nodes|array|wrap|wait|export|test-only)(=|$)|-[JoenNaW]"
)
_LONGEST_SETUP = 1 << 16

PLACEMENT_OPTIONS = (
    click.option("--on", metavar="local|ssh|slurm", help="[default: as the other options imply]"),
    *HOST_OPTIONS,
    *(click.option(f"--{flag}", help=f"For Slurm: sbatch's --{flag}.") for flag in _SBATCH_FLAGS),
    *(
        click.option(f"--preemptible-{flag}", help=f"For Slurm: the {flag} above the minimum.")
        for flag in _PREEMPTIBLE_FLAGS
    ),
    click.option("--setup", metavar="FILE|LINE", help="For Slurm: runs before each worker."),
    click.option("--sbatch", multiple=True, metavar="OPTION", help="Any other; repeatable."),
)


def place(options: dict[str, Any], *, in_foreground: bool) -> dict[str, Any]:
    """Takes PLACEMENT_OPTIONS out of `options`, and returns the spec's fields that they decide."""
    on, slurm = options.pop("on"), _read_slurm(options)
    gpus, procs, workers = options.pop("gpus"), options.pop("procs"), options.pop("workers")
    if gpus and procs in (None, gpus) and os.environ.get(CPU_SLOTS_VARIABLE) == "1":
        gpus, procs = None, gpus
    given = [options.pop(name) for name in ("hosts", "hostfile", "host_discovery_script")]
    hosts, script = read_hosts(given[0], given[1], given[2], gpus or procs or 1)
    least, most = options["min_workers"], options["max_workers"]
    if (hosts or script) and on not in (None, "ssh"):
        raise UsageError(f"a list of hosts is for --on ssh, not --on {on}")
    if slurm != Slurm() and (on not in (None, "slurm") or hosts or script):
        raise UsageError(f"Slurm's options are for --on slurm, not --on {on or 'ssh'}")
    on = on or ("ssh" if hosts or script else "slurm" if slurm != Slurm() else None)
    fields: dict[str, Any] = {"backend": on or "local"}
    if on is None or (on == "slurm" and in_foreground and slurm == Slurm()):
        from shoal.backends.slurm import allocation

        if job_id := allocation.current_id():
            hosts, gpus, procs = allocation.divide(allocation.survey(), gpus, procs, workers)
            fields |= {"backend": "slurm", "allocation": job_id}
    if on == "slurm" and not hosts:
        fields["slurm"], granted = slurm, _gpus_in(slurm)
        if gpus and 0 < granted < gpus:
            raise UsageError(f"--gpus {gpus} is more than the {granted} that --gres asks for")
        gpus = granted if gpus is None else gpus
    if workers is None:
        room = most if script else sum(host.slots // max(gpus or procs or 1, 1) for host in hosts)
        workers = max(min(room, most), least)
    sizes = {"gpus": gpus or 0, "procs": procs, "workers": workers}
    return fields | sizes | {"hosts": hosts, "discovery_script": script}


def _read_slurm(options: dict[str, Any]) -> Slurm:
    def flags(names: tuple[str, ...], prefix: str = "") -> list[str]:
        values = {name: options.pop(prefix + name) for name in names}
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    if re.fullmatch(r"\d.*[smhd]", options["time"] or ""):  # Not one of Slurm's own forms.
        options["time"] = math.ceil(parse_duration(options["time"]) / 60)
    further = options.pop("sbatch")
    for option in further:
        if not re.match(r"--[a-z-]+(=|$)|-[a-zA-Z]\S*$", option):
            raise UsageError(f"--sbatch {option!r} is not one option, as in --sbatch=--mem=8G")
        if _SHOALS_OWN.match(option):
            raise UsageError(f"--sbatch {option}: Shoal sets that itself, for each Slurm job")
    common, extra = flags(_SBATCH_FLAGS), flags(_PREEMPTIBLE_FLAGS, "preemptible_")
    return Slurm((*common, *further), tuple(extra), _read_setup(options.pop("setup") or ""))


def _read_setup(given: str) -> str:
    path = Path(given[:255]).expanduser()
    if not path.is_file():
        if re.fullmatch(r"\S+\.(sh|bash|env)", given):
            raise UsageError(f"--setup: there is no file {given}")
        return given
    if path.stat().st_size > _LONGEST_SETUP:
        raise UsageError(f"--setup: {given} is over the limit of {_LONGEST_SETUP >> 10} KiB")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _gpus_in(slurm: Slurm) -> int:
    """As in --gres=gpu:v100:4."""
    pattern = r"(?:--gres=|,)gpu(?::(?!\d+(?:,|$))[^:,]+)?(?::(\d+))?(?=,|$)"
    found = [match for option in slurm.options for match in re.finditer(pattern, option)]
    return sum(int(match[1] or 1) for match in found)
