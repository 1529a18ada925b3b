"""The batch job that starts one or more workers."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.backends.hosts import remote_command
from shoal.backends.slurm import containers, gres
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder, JobRecord, fingerprint
from shoal.common.job.term import WorkerRecord

SETUP_FAILED = "shoal: --setup failed"

_AGENT = "shoal.controlplane.agent"
_BYTES = {"m": 1e-3, "": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, letters in enumerate(("kK", "M", "G", "T", "P"))
    for prefix in letters
    for suffix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class BatchJob:
    options: list[str]
    """They stand in the script too. On the command line they outrank the SBATCH_* variables."""
    script: str


def job_name(record: JobRecord) -> str:
    """All of a job's Slurm jobs have it, so they can be found even if their ids are lost."""
    return f"{record.spec.name}-{fingerprint(record.token)}"


def batch_job(folder: JobFolder, record: JobRecord, workers: Sequence[WorkerRecord]) -> BatchJob:
    spec, slurm = record.spec, record.spec.slurm
    assert slurm is not None
    instead = slurm.preemptible_options if workers[0].is_preemptible else ()
    replaced = tuple(f"{option.partition('=')[0]}=" for option in instead)
    chosen = [*(option for option in slurm.options if not option.startswith(replaced)), *instead]
    options = [
        *_resources(spec, len(workers), chosen),
        *chosen,
        f"--job-name={job_name(record)}",
        "--output=/dev/null",  # A path here is a pattern, and the job's folder is not one.
        "--no-kill",
        "--export=ALL",
    ]
    setup = slurm.setup.strip()
    identities = [f"{worker.index}:{worker.attempt}" for worker in workers]
    srun, agent = ["srun"], remote_command(f"{_AGENT}.batch", str(folder.path), *identities)
    if spec.container:
        srun = remote_command(f"{_AGENT}.container_host", str(folder.path), "srun")
        agent = containers.for_srun(
            spec, folder, f"{_AGENT}.in_container", str(folder.path), *identities
        )
    step = *srun, "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--export=ALL"
    lines = [
        "#!/bin/bash",
        *map(_directive, options),
        "set -e",
        f'exec >>{shlex.quote(str(folder.path / "slurm"))}/"$SLURM_JOB_ID".log 2>&1',
        f"cd {shlex.quote(spec.working_dir)}",
        *([f"trap 'echo \"{SETUP_FAILED} with status $?\"' ERR", setup] if setup else []),
        # One worker's end is not the others', and srun does not inherit the cores by itself.
        f"exec {shlex.join(step)} \\",
        '    ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \\',
        f"    {shlex.join(agent)}",
    ]
    return BatchJob(options, "\n".join(lines) + "\n")


def _resources(spec: JobSpec, workers: int, chosen: list[str]) -> list[str]:
    options = [f"--ntasks={workers}"]
    if spec.cpu:
        options.append(f"--cpus-per-task={math.ceil(_amount(spec.cpu))}")
    elif not any(re.match("--cpus-per-|--mincpus|-c", option) for option in chosen):
        # A count per task would override the site's default per GPU, and a minimum does not.
        options.append(f"--{'mincpus' if spec.gpus else 'cpus-per-task'}={spec.procs_per_worker}")
    if spec.memory:
        options.append(f"--mem={math.ceil(_amount(spec.memory) / 2**20)}M")
    if spec.gpus and not gres.names_gpus(chosen):
        options.append(f"--gres=gpu:{spec.gpus}")
    if spec.gpus or spec.memory:  # Slurm grants these by the node.
        options += [f"--nodes={workers}", "--ntasks-per-node=1"]
    return options


def _amount(quantity: str) -> float:
    number = quantity.rstrip("".join(_BYTES))
    return float(number) * float(_BYTES[quantity.removeprefix(number)])


def _directive(option: str) -> str:
    """A comment for one that sbatch's own quoting cannot hold."""
    if re.fullmatch(r"[\w=:,./@%+-]+", option):
        return f"#SBATCH {option}"
    if option.isprintable() and not re.search(r"[\"'\\]", option):
        return f'#SBATCH "{option}"'
    return f"# On sbatch's command line: {json.dumps(option)}"
