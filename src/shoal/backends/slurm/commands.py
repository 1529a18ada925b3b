"""Slurm's commands. Only options and formats that hold from release 22.05 on are used."""

import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.errors import ShoalError, UsageError

TIMEOUT = 120.0
_FIELDS = ("JobID", "Name", "State", "TimeLeft", "TimeLimit", "PreemptTime", "RestartCnt", "Reason")
_TEMPORARY = re.compile(
    "timed out|unable to contact|connection refused|temporarily|try again|zero bytes|standby mode"
    "|communication.* failure|rate limit|no answer",
    re.IGNORECASE,
)
# Slurm's reasons for a user's, an account's and a QOS's limit, and the words of TACC's filter.
_QUEUE_FULL = re.compile("MaxSubmit|GrpSubmit|Too many simultaneous jobs")
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
)


class BusyError(ShoalError):
    """Slurm's controller is overloaded or restarting."""


class QueueFullError(BusyError):
    """That passes only when other jobs of the user or the group end."""


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    state: str
    time_left: float
    time_limit: float
    was_preempted: bool
    restarts: int
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_waiting(self) -> bool:
        return self.state.startswith(("PENDING", "REQUEUE"))

    def describe(self) -> str:
        return f"Slurm job {self.id}" + (f" is pending ({self.reason})" if self.is_waiting else "")


def outside_any_job(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Slurm's commands take defaults from these, which are those of another job or purpose."""
    prefixes = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    return {
        name: text for name, text in env.items() if name in kept or not name.startswith(prefixes)
    }


def call(
    *command: str, script: str = "", env: Mapping[str, str] = os.environ, cwd: str | None = None
) -> str:
    try:
        result = subprocess.run(
            command,
            input=os.fsencode(script),
            env=outside_any_job(env),
            cwd=cwd,
            capture_output=True,
            timeout=TIMEOUT,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise BusyError(f"{command[0]} got no answer in {TIMEOUT:g} s") from None
    except FileNotFoundError as error:
        raise UsageError(f"there is no {error.filename}; is this a Slurm login node?") from None
    except OSError as error:  # Such as no memory for a process, or a stale folder.
        raise BusyError(f"cannot run {command[0]}: {error}") from None
    if result.returncode:
        # A site's filter may give its reason on standard output, after a banner.
        lines = result.stdout.decode(errors="replace").strip().splitlines()[-3:]
        lines += result.stderr.decode(errors="replace").splitlines()
        said = "; ".join(
            line.strip().removeprefix(f"{command[0]}: ").removeprefix("error: ")
            for line in lines
            if line.strip()
        )
        raise _kind_of_failure(said, command[1:])(f"{command[0]}: {said[:600]}")
    return result.stdout.decode(errors="replace")


def _kind_of_failure(said: str, arguments: Sequence[str]) -> type[ShoalError]:
    """Slurm's commands exit with 1 whatever the cause, so here their words become a type. They may
    quote the name of a partition, an account or a job, which says nothing of the cause."""
    for value in filter(None, (argument.partition("=")[2] for argument in arguments)):
        said = re.sub(rf"(?<![\w-]){re.escape(value)}(?=$|[;'\"])", "", said)
    if _QUEUE_FULL.search(said):
        return QueueFullError
    return BusyError if _TEMPORARY.search(said) else UsageError


def own_words(printed: bytes) -> list[str]:
    """The lines of a step that failed, without Slurm's remarks on that if there are others."""
    lines = printed.decode(errors="replace").strip().splitlines()
    own = [line for line in lines if not line.startswith(("srun:", "slurmstepd", "pyxis:"))]
    # Pyxis indents what it quotes from enroot, which has the cause.
    return own or [line for line in lines if "pyxis:  " in line] or lines


def own_jobs() -> list[QueuedJob]:
    """All of this user's in one call, with those that have just ended."""
    form = ",".join(f"{field}:200|" for field in _FIELDS)
    return parse_jobs(call("squeue", "--me", "--all", "--states=all", "-h", f"--Format={form}"))


def parse_jobs(listing: str) -> list[QueuedJob]:
    jobs = []
    for line in listing.splitlines():
        fields = [field.strip() for field in line.split("|")[:-1]]
        # Not so for other jobs, whose names hold anything.
        if len(fields) == len(_FIELDS) and fields[-2].isdecimal():
            id_, name, state, left, limit, preempted_at, restarts, reason = fields
            was_preempted = any(map(str.isdigit, preempted_at))
            times = parse_time(left), parse_time(limit)
            jobs.append(QueuedJob(id_, name, state, *times, was_preempted, int(restarts), reason))
    return jobs


def parse_time(text: str) -> float:
    """[[days-]hours:]minutes:seconds. Slurm prints INVALID for time that has run out."""
    if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text):
        units = zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)
        return sum(int(count) * seconds for count, seconds in units)
    return 0 if text == "INVALID" else math.inf


def parse_job_id(answer: str) -> str:
    """From what `sbatch --parsable` printed."""
    # A site's wrapper may print more, and a federation adds ";cluster".
    ids = re.findall(r"^(\d+)(?:;\S*)?\s*$", answer, re.MULTILINE)
    if not ids:
        raise UsageError(f"sbatch printed no job id, but: {answer.strip()[:200]}")
    return str(ids[-1])


def host_names(node_list: str) -> list[str]:
    if "[" not in node_list:
        return node_list.replace(",", " ").split()
    return call("scontrol", "show", "hostnames", node_list).split()
