"""Where a job's workers go, and how many there are."""

import math
import os
import re
from pathlib import Path
from typing import Any

from shoal.backends.slurm import allocation, gres
from shoal.client.request.options import PREEMPTIBLE_FLAGS, SBATCH_FLAGS, Options
from shoal.common.documents.text import read_text
from shoal.common.job.hosts import parse_name, read_choice
from shoal.common.job.settings import PLACES
from shoal.common.job.spec import CPU_SLOTS_VARIABLE, DEFAULT_MAX_WORKERS, Slurm
from shoal.common.units import parse_duration
from shoal.errors import UsageError

_SHOALS_OWN = re.compile(
    r"--(job-name|output|error|ntasks|nodes|array|wrap|wait|export|test-only)(=|$)|-[JoenNaW]"
)
_LONGEST_SETUP = 1 << 16


def place(options: Options, default: str | None, *, in_foreground: bool) -> dict[str, Any]:
    """The fields of the spec that this decides."""
    on, slurm = choose_place(options, default), _read_slurm(options)
    gpus, procs = options.gpus, options.procs
    workers = None if options.workers == "auto" else options.workers
    has_cpu_slots = os.environ.get(CPU_SLOTS_VARIABLE) == "1" and on != "kubernetes"
    if gpus and procs in (None, gpus) and has_cpu_slots:
        gpus, procs = None, gpus
    given = options.hosts, options.hostfile, options.host_discovery_script
    hosts, script = read_choice(*given, gpus or procs or 1)
    fields: dict[str, Any] = {"backend": on or "local"}
    may_be_here = on is None or (on == "slurm" and in_foreground and slurm == Slurm())
    if may_be_here and (job_id := allocation.current_id()):
        hosts, gpus, procs = allocation.divide(allocation.survey(), gpus, procs, workers)
        fields |= {"backend": "slurm", "allocation": job_id}
    if on == "slurm" and not hosts:
        fields["slurm"] = slurm
        gpus = gres.per_worker(slurm.options, gpus, options.min_workers or 1)
    if options.workers == "auto":
        workers = options.max_workers
        fields["is_dynamic"] = bool(hosts) or on in (None, "local", "ssh")
        if not fields["is_dynamic"] and workers == DEFAULT_MAX_WORKERS:
            raise UsageError(f"--workers auto asks {on} for all of --max-workers; give a lower one")
    if fields["backend"] in ("local", "ssh") and re.fullmatch(r"-?\d{1,9}", options.priority or ""):
        fields["priority"] = int(options.priority or 0)
    if workers is None and options.autoscale:
        workers = options.min_workers or 1
    elif workers is None:
        room = sum(host.slots // max(gpus or procs or 1, 1) for host in hosts)
        most = options.max_workers
        workers = max(most if script else min(room, most), options.min_workers or 1)
    sizes = {"gpus": gpus or 0, "procs": procs, "workers": workers}
    return fields | sizes | {"hosts": hosts, "discovery_script": script}


def choose_place(options: Options, default: str | None) -> str | None:
    """--on, or what the other options imply, or the configured default."""
    if options.on not in (None, *PLACES):
        raise UsageError(f"--on {options.on} is not available; choose from {', '.join(PLACES)}")
    listed = options.hosts, options.hostfile, options.host_discovery_script
    hints = {
        "ssh": ("a list of hosts is", listed != (None, None, None)),
        "slurm": (
            "Slurm's options are",
            _read_slurm(options) != Slurm() or options.container_runtime,
        ),
        "kubernetes": ("--context and --namespace are", options.context or options.namespace),
    }
    on = options.on
    for implied, (subject, is_given) in hints.items():
        if is_given and (on := on or implied) != implied:
            raise UsageError(f"{subject} for --on {implied}, not --on {on}")
    return on or default


def _read_slurm(options: Options) -> Slurm:
    def flags(names: tuple[str, ...], prefix: str = "") -> list[str]:
        values = {name: getattr(options, prefix + name) for name in names}
        if re.fullmatch(r"\d.*[smhd]", values.get("time") or ""):  # Not one of Slurm's own forms.
            values["time"] = math.ceil(parse_duration(values["time"]) / 60)
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    for option in options.sbatch:
        if not re.match(r"--[a-z-]+(=|$)|-[a-zA-Z]\S*$", option):
            raise UsageError(f"--sbatch {option!r} is not one option, as in --sbatch=--mem=8G")
        if option.startswith("--container-image"):
            raise UsageError(f"--sbatch {option}: write --container-runtime pyxis --image IMAGE")
        if _SHOALS_OWN.match(option):
            raise UsageError(f"--sbatch {option}: Shoal sets that itself, for each Slurm job")
    common, extra = flags(SBATCH_FLAGS), flags(PREEMPTIBLE_FLAGS, "preemptible_")
    setup, given = _read_setup(options.setup or ""), options.submit_host
    if (host := parse_name(given) if given else "") is None:
        raise UsageError(f"--submit-host {given!r} is not a host; options go in ~/.ssh/config")
    return Slurm((*common, *options.sbatch), tuple(extra), setup, host)


def _read_setup(given: str) -> str:
    path = Path(given[:255]).expanduser()
    if not path.is_file():
        if re.fullmatch(r"\S+\.(sh|bash|env)", given):
            raise UsageError(f"--setup: there is no file {given}")
        return given
    return read_text(str(path), _LONGEST_SETUP, "replace").replace("\r\n", "\n")
