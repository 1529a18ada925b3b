"""A Slurm site's rules: first those that a login node can see, then those of a short job."""

import contextlib
import re
import secrets
from collections.abc import Iterator
from importlib import metadata
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from shoal.api import submitting
from shoal.backends.hosts import remote_command
from shoal.backends.slurm import commands, containers, login_node
from shoal.cli.doctor import compute_node, facts
from shoal.cli.doctor.finding import Finding
from shoal.client.request.options import Options
from shoal.common.job import network_fs
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.common.job.store import JobRecord, home
from shoal.common.units import plural
from shoal.errors import ShoalError

T = TypeVar("T")

_OLDEST = (22, 5)
_JOB_TIMEOUT = 180.0
_JOB_MINUTES = "5"


def examine(options: Options) -> Iterator[Finding]:
    name = f"doctor-{secrets.token_hex(3)}"
    command = tuple(remote_command(compute_node.__name__, name))
    options = replace(options, name=name, command=command, on="slurm", max_restarts=0)
    spec, _ = submitting.resolve(options)
    try:
        yield from judge_settings(commands.call("scontrol", "show", "config"), options)
        partitions = commands.call("scontrol", "--all", "--oneliner", "show", "partition")
        yield from judge_partitions(partitions, options)
        login_node.try_out(JobRecord.new(spec))
        yield Finding("ok", "sbatch", "it accepts a job with these options")
        if not network_fs.holds(home()):
            cure = "the nodes must share it, or SHOAL_HOME must name a folder that they do"
            yield Finding("warning", str(home()), f"it is on no network file system; {cure}")
        # A short job fits into gaps in the schedule.
        short = replace(options, time=_JOB_MINUTES, liveness_timeout=10.0)
        spec, _ = submitting.resolve(short)
        yield from _ask_a_node(replace(spec, container=None))
        if spec.container:
            yield from _try_the_image(spec, spec.container.runtime)
    except ShoalError as error:
        yield Finding("FAILED", "Slurm", str(error))


def judge_settings(listing: str, options: Options) -> Iterator[Finding]:
    settings = dict(re.findall(r"^(\S+) += (.*)$", listing, re.MULTILINE))
    version = settings.get("SLURM_VERSION", "of an unknown release")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        yield Finding("FAILED", "Slurm", f"{version}; Shoal needs 22.05 or later")
    else:
        yield Finding("ok", "Slurm", version)
    is_off = settings.get("JobRequeue") in ("0", "No", "no") and "--requeue" not in options.sbatch
    if is_off or "--no-requeue" in options.sbatch:
        cure = "give --sbatch=--requeue, or use `shoal resume` after its last node has failed"
        yield Finding("warning", "Slurm", f"it does not requeue a job by itself; {cure}")
    else:
        yield Finding("ok", "Slurm", "it requeues a job whose last node fails")


def judge_partitions(listing: str, options: Options) -> Iterator[Finding]:
    chosen = f"{options.partition or ''},{options.preemptible_partition or ''}".split(",")
    for line in listing.splitlines():
        rules = dict(re.findall(r"(\w+)=(\S*)", line))
        name, is_default = rules.get("PartitionName"), rules.get("Default") == "YES"
        if name not in chosen and (options.partition or not is_default):
            continue
        subject = f"partition {name}"
        yield Finding("ok", subject, f"its time limit is {rules.get('MaxTime')}")
        if (hosts := rules.get("AllocNodes", "ALL")) != "ALL" and not options.submit_host:
            yield Finding("warning", subject, f"it takes jobs only from {hosts}; see --submit-host")
        if re.search("REQUEUE|CANCEL", rules.get("PreemptMode", "")) and (
            rules.get("GraceTime") == "0"
        ):
            text = "it preempts with no grace time, so a last worker may lose what it has not saved"
            yield Finding("warning", subject, text)


def _ask_a_node(spec: JobSpec) -> Iterator[Finding]:
    subject = "compute node"
    if isinstance(answer := _run(spec, subject, compute_node.Answer), Finding):
        yield answer
        return
    yield Finding("ok", subject, f"it runs Shoal from its folder, with {plural(spec.gpus, 'GPU')}")
    if answer.refusal:
        text = f"a job could not grow or outlive its time limit: {answer.refusal}"
        yield Finding("FAILED", subject, text)
    else:
        yield Finding("ok", subject, "it can queue further workers")


def _try_the_image(spec: JobSpec, runtime: str) -> Iterator[Finding]:
    subject = f"image {spec.image}"
    if runtime == "pyxis" and "--container-image" not in commands.call("srun", "--help"):
        yield Finding("FAILED", subject, "this site's srun has no Pyxis; try apptainer")
        return
    command = containers.PYTHON, "-P", "-m", facts.__name__
    if isinstance(inside := _run(replace(spec, command=command), subject, facts.Facts), Finding):
        yield inside
    elif (theirs := inside.versions["shoal"]) != (ours := metadata.version("shoal")):
        yield Finding("FAILED", subject, f"it has Shoal {theirs}, and needs {ours} as here")
    else:
        yield Finding("ok", subject, f"{runtime} runs it, with torch {inside.versions['torch']}")


def _run(spec: JobSpec, subject: str, kind: type[T]) -> T | Finding:
    """What a short job prints as JSON, or why it did not."""
    job = submitting.submit(spec)
    try:
        status = job.wait(_JOB_TIMEOUT)
        printed = [line.text for line in job.log().read()]
    except ShoalError as error:
        return Finding("warning", subject, f"not checked, since {error}: {job.status().message}")
    finally:
        job.delete()
    for text in printed if status.status is State.SUCCEEDED else ():
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=kind)
    return Finding("FAILED", subject, status.message.removesuffix(f"; {spec.how_to_continue}"))
