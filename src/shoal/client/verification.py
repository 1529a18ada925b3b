"""Training again from one of a job's checkpoints to the next, to see whether the bits agree.

That is a job of its own on this machine, with its own output. The first is only read.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoal.backends import gpus
from shoal.backends.hosts import is_of_one_host
from shoal.client import submission
from shoal.client.checkpoints import find_checkpoint
from shoal.client.handle import Handle
from shoal.common.checkpoint_format import layout
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.comparison import Fingerprint
from shoal.common.checkpoint_format.layout import START_VARIABLE, STOP_VARIABLE, Entry
from shoal.common.checkpoint_format.manifest import DamageError
from shoal.common.job import output
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobRecord, home
from shoal.errors import ShoalError, UsageError

_PREFIX_LENGTH = 35
"""Of the job's name, in that of the rerun."""


@dataclass(frozen=True)
class Comparison:
    first_step: int
    last_step: int
    stored: Fingerprint
    repeated: Fingerprint


def verify(
    job: Handle, which: str | None, say: Callable[[str], None], watch: Callable[[Handle], JobStatus]
) -> Comparison:
    """`which` is a step or a name. `watch` follows the rerun to its end."""
    (record, payload), catalog = job.record(), Catalog(*job.open_output())
    start, end = _choose(job.name, catalog.finished(), which, START_VARIABLE in record.spec.env)
    first_step, last_step = start.position[0] if start else 0, end.position[0]
    with contextlib.ExitStack() as cleanup:
        home().mkdir(parents=True, exist_ok=True)  # The temporary folder may be too small.
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".verify-", dir=home()))
        copy = Catalog(*output.open_filesystem(scratch))
        try:  # Both are read now, since a job that runs will prune them.
            if start:
                _copy(catalog, start, copy)
            stored = Fingerprint.of(catalog, end)
        except DamageError as error:
            raise ShoalError(
                f"the checkpoint of step {first_step} or {last_step} is damaged, or was pruned "
                f"just now: {error}"
            ) from error
        spec = _spec_of_the_rerun(record.spec, scratch, end)
        rerun = submission.submit_here(spec, payload, _environment(record))
        cleanup.callback(rerun.delete)
        say(f"training again from step {first_step} to step {last_step}, as job {rerun.name}")
        status = watch(rerun)
        reached = next((e for e in copy.finished() if e.position == end.position), None)
        if reached is None:
            cause = status.message if status.status is State.FAILED else ""
            raise ShoalError(
                f"training again did not reach the checkpoint of step {last_step}: "
                + (cause or f"it ended at step {status.step}; has the script changed since?")
            )
        return Comparison(first_step, last_step, stored, Fingerprint.of(copy, reached))


def _choose(
    name: str, entries: list[Entry], which: str | None, has_an_origin: bool
) -> tuple[Entry | None, Entry]:
    """Two of one timeline, with steps between them. None stands for the start of the script."""
    if not entries:
        raise UsageError(f"job {name} has no checkpoint yet, and so nothing to compare with")
    start = None if which in (None, "0") else find_checkpoint(name, entries, str(which))
    own = [entry for entry in entries if entry.timeline == (start or entries[0]).timeline]
    if which is None:
        start = next((entry for entry in own if entry.position[0] < own[0].position[0]), None)
    step = start.position[0] if start else 0
    if start is None and has_an_origin:
        raise UsageError(
            f"job {name} went on from another job's checkpoint, so it takes two of its own to "
            f"verify it; see `shoal checkpoints {name}`"
        )
    if not (later := [entry for entry in own if entry.position[0] > step]):
        raise UsageError(
            f"job {name} has no checkpoint after step {step} to compare with; give an earlier "
            f"--from, or 0. See `shoal checkpoints {name}`"
        )
    return start, later[-1]


def _copy(source: Catalog, entry: Entry, target: Catalog) -> None:
    for path in (
        *source.files_of(entry).by_path(entry.folder),
        f"{entry.folder}/{layout.MANIFEST}",
    ):
        if ".." in Path(path).parts:
            raise DamageError(f"{path} lies outside it")
        Path(target.root, path).parent.mkdir(parents=True, exist_ok=True)
        with source.reading(path) as file, Path(target.root, path).open("wb") as written:
            shutil.copyfileobj(file, written, 8 << 20)
    target.verify(entry)


def _spec_of_the_rerun(spec: JobSpec, scratch: str, end: Entry) -> JobSpec:
    """One worker."""
    if spec.is_etjob:
        raise UsageError(f"the command of job {spec.name} has started no program to run again")
    env = {name: text for name, text in spec.env.items() if name != START_VARIABLE}
    devices, shards = _fit(spec, len(gpus.visible_gpus()) if spec.gpus else 0)
    return JobSpec(
        name=f"{spec.name[:_PREFIX_LENGTH]}-verify-{secrets.token_hex(3)}",
        command=spec.command,
        working_dir=spec.working_dir,
        output_dir=scratch,
        env=env | {STOP_VARIABLE: ",".join(map(str, end.position))},
        gpus=devices,
        shards=shards,
        max_restarts=0,
        liveness_timeout=spec.liveness_timeout,
        step_timeout=spec.step_timeout,
        has_payload=spec.has_payload,
    )


def _fit(spec: JobSpec, at_hand: int) -> tuple[int, int]:
    """As many of a worker's GPUs as there are, and its shards, which the model may need to fit.
    With no GPU it is one process."""
    devices = min(spec.gpus, at_hand)
    shards = max(min(spec.shards, devices), 1)
    return devices - devices % shards, shards


def _environment(record: JobRecord) -> dict[bytes, bytes]:
    """The submitter's, but for what describes a machine. Slurm's set-up script is for its nodes,
    so the present shell has to stand in for it."""
    if record.spec.slurm and record.spec.slurm.setup:
        return dict(os.environb)

    def is_present(name: bytes) -> bool:
        return name == b"SHOAL_HOME" or is_of_one_host(os.fsdecode(name))

    theirs = {name: text for name, text in record.environment.items() if not is_present(name)}
    return theirs | {name: text for name, text in os.environb.items() if is_present(name)}
