"""Each host by itself, then all together in a real job."""

import secrets
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from shoal.api import submitting
from shoal.backends.hosts import explain_failure, remote_command
from shoal.backends.ssh import over_ssh
from shoal.cli.doctor.facts import Facts, gather
from shoal.cli.doctor.finding import Finding
from shoal.client.handle import Handle
from shoal.common import network
from shoal.common.job.spec import Host, JobSpec
from shoal.common.job.status import JobStatus, State
from shoal.common.units import plural
from shoal.errors import ShoalError

_ENOUGH_SHARED_MEMORY = 1 << 30
_ANSWER_TIMEOUT = 60.0
_JOB_TIMEOUT = 180.0
_AT_ONCE = 32
_POLL = 0.1


def examine(hosts: Sequence[Host], gpus: int) -> Iterator[Finding]:
    """With no hosts, it examines this machine."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(hosts, pool.map(_ask, hosts), strict=True))
    known = {host.name: facts for host, facts in answers.items() if isinstance(facts, Facts)}
    for host, answer in answers.items():
        if isinstance(answer, str):
            yield Finding("FAILED", host.name, answer)
    if not hosts:
        known = {"this machine": gather()}
    for name, facts in known.items():
        yield from _judge(name, facts, gpus)
    yield from _compare_versions(known)
    fit = [name for name, facts in known.items() if facts.gpus >= gpus]
    if fit:
        yield from _train_together(fit if hosts else [], gpus)


def _ask(host: Host) -> Facts | str:
    command = over_ssh(host.name, remote_command("shoal.cli.doctor.facts"))
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_TIMEOUT
        )
        if answer.returncode:
            return explain_failure(answer.returncode, answer.stderr)
        # A login script may have printed something first.
        return msgspec.json.decode(answer.stdout.strip().rpartition(b"\n")[2], type=Facts)
    except subprocess.TimeoutExpired:
        return f"no answer in {_ANSWER_TIMEOUT:g} s"
    except (OSError, msgspec.DecodeError) as error:
        return str(error)


def _judge(name: str, facts: Facts, gpus: int) -> Iterator[Finding]:
    own = {address for addresses in facts.interfaces.values() for address in addresses}
    text = f"its name, {facts.name}, resolves to {facts.resolves_to or 'nothing'}"
    if facts.resolves_to in own and not network.is_loopback(facts.resolves_to):
        yield Finding("ok", name, text)
    else:
        cure = "Shoal does without, but other launchers need its real address in /etc/hosts"
        yield Finding("warning", name, f"{text}; {cure}")
    if facts.gpus < gpus:
        yield Finding("FAILED", name, f"it shows {plural(facts.gpus, 'GPU')}, and needs {gpus}")
    else:
        yield Finding("ok", name, plural(facts.gpus, "GPU"))
    text = f"{facts.shared_memory >> 20} MiB free in /dev/shm"
    if facts.shared_memory < _ENOUGH_SHARED_MEMORY:
        yield Finding("warning", name, f"{text}; loader processes and NCCL may need more")
    else:
        yield Finding("ok", name, text)


def _compare_versions(known: dict[str, Facts]) -> Iterator[Finding]:
    for package in next(iter(known.values())).versions if known else ():
        users = defaultdict(list)
        for name, facts in known.items():
            users[facts.versions[package]].append(name)
        if len(users) == 1:
            yield Finding("ok", package, next(iter(users)))
        else:
            text = "; ".join(f"{version} on {', '.join(names)}" for version, names in users.items())
            yield Finding("warning", package, f"{text}; equal bits need the same everywhere")


def _train_together(names: list[str], gpus: int) -> Iterator[Finding]:
    workers = max(len(names), 1)
    procs = gpus or (2 if workers == 1 else 1)
    spec = JobSpec(
        name=f"doctor-{secrets.token_hex(3)}",
        command=tuple(remote_command("shoal.cli.doctor.all_reduce")),
        working_dir=str(Path.cwd()),
        backend="ssh" if names else "local",
        hosts=tuple(Host(name, procs) for name in names),
        workers=workers,
        min_workers=workers,
        gpus=gpus,
        procs=procs,
        max_restarts=0,
        is_pooled=False,
        liveness_timeout=10.0,
    )
    job = submitting.submit(spec)
    try:
        status, refusals = _follow(job)
        printed = [line.text for line in job.log().read() if line.text.startswith("all-reduce")]
    except ShoalError as error:
        yield Finding("FAILED", "network", f"{error}: {job.status().message}")
        return
    finally:
        job.delete()
    if status.status is State.SUCCEEDED:
        if workers > 1:
            yield Finding("ok", "network", f"all {workers} hosts reach each other, both ways")
        yield Finding("ok", "network", printed[0])
        return
    for cause in refusals or [status.message]:
        yield Finding("FAILED", "network", cause)


def _follow(job: Handle) -> tuple[JobStatus, list[str]]:
    """How it ended, and why workers were refused, which only a running job shows."""
    deadline, refusals = time.monotonic() + _JOB_TIMEOUT, dict[str, str]()
    while (status := job.status()).status.is_active:
        if time.monotonic() > deadline:
            raise ShoalError(f"a test job did not end within {_JOB_TIMEOUT:g} s")
        refusals |= {i.name: i.note for i in status.instances if i.status == "REFUSED"}
        time.sleep(_POLL)
    return job.wait(), list(dict.fromkeys(refusals.values()))
