"""An etjob's command, and the variables that Arena gives it."""

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from shoal.common.job.spec import JobSpec
from shoal.errors import UsageError

TOOLS = ("horovodrun", "ddlrun", "torchrun")

_FIRST_WORD = r"(?:^|[;&|(\n])\s*(?:\w+=\S*\s+|exec\s+|time\s+|shoal\s+)*({})(?:\s|$)"


def read(words: Sequence[str], *, is_etjob: bool) -> tuple[str, ...] | None:
    """None for a command that is to run once per replica. One that calls a launcher never is."""
    if is_etjob and len(words) > 1:
        return tuple(words)
    is_a_line = len(words) == 1
    line = " ".join(words) if is_a_line else shlex.join(words)
    if is_etjob:  # As Arena reads it, where a newline is a space.
        line = re.sub(r"[ \t]*\\?\r?\n\s*", " ", line).strip()
        if found := re.search(_FIRST_WORD.format("deepspeed|mpirun|mpiexec"), line):
            raise UsageError(
                f"{found[1]} cannot reach an etjob's workers, which run no sshd; start the program "
                "with torchrun or horovodrun"
            )
    elif not re.search(
        _FIRST_WORD.format("|".join(TOOLS)), line if is_a_line else " ".join(words[:2])
    ):
        return None
    return ("sh", "-c", line) if line else ()


def with_variables(spec: JobSpec, given_gpus: int | None) -> JobSpec:
    """`given_gpus` may stand for CPU slots."""
    sizes = {
        "workers": spec.min_workers if spec.is_dynamic else spec.workers,
        "gpus": given_gpus or spec.gpus,
        "minWorkers": spec.min_workers,
        "maxWorkers": spec.max_workers,
    }
    return replace(spec, env={name: str(size) for name, size in sizes.items()} | spec.env)
