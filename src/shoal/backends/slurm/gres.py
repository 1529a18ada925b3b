"""GPUs in Slurm's terms: how many a job asks for, and how many it was given."""

import re
from collections.abc import Sequence

from shoal.errors import UsageError

_GPU = r"(?:gres[:/])?gpu"
_AMONG_RESOURCES = re.compile(r"--(?:gres|tres-per-task)=(.*)")
_PER_WORKER = re.compile(r"--gpus-per-(?:node|task)=(.*)")
_PER_JOB = re.compile(r"(?:--gpus=|-G)(.*)")
_DETAIL = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", re.MULTILINE)


def names_gpus(options: Sequence[str]) -> bool:
    return any(_count(option) or option.startswith("--gpus-per-socket") for option in options)


def per_worker(options: Sequence[str], given: int | None, min_workers: int) -> int:
    """A worker's GPUs, by --gpus if that is `given`, and otherwise by sbatch's options."""
    for option in options:
        if _PER_JOB.fullmatch(option) and min_workers > 1:
            raise UsageError(
                f"--sbatch {option} counts the GPUs of a whole Slurm job, which may fall unevenly "
                "to its workers; use --sbatch=--gpus-per-node=N"
            )
        if option.startswith("--gpus-per-socket") and given is None:
            raise UsageError(f"--sbatch {option} does not say how many a worker has; add --gpus")
    most = max(options, key=_count, default="")
    if given and 0 < _count(most) < given:
        flag = most.partition("=")[0]
        raise UsageError(f"--gpus {given} is more than the {_count(most)} that {flag} asks for")
    return _count(most) if given is None else given


def parse_granted(details: str) -> dict[str, int]:
    """From `scontrol show job -d`: each list of nodes, with the GPUs on each of those."""
    granted: dict[str, int] = {}
    for nodes, resources in _DETAIL.findall(details):
        # The count is missing in some releases, and the indices never are.
        lists = re.findall(rf"(?:^|,){_GPU}(?::[^(,]*)?\(IDX:([\d,-]+)\)", resources)
        runs = re.findall(r"(\d+)(?:-(\d+))?", ",".join(lists))
        granted.setdefault(nodes, sum(int(last or first) - int(first) + 1 for first, last in runs))
    return granted


def _count(option: str) -> int:
    """As in --gres=gpu:v100:4, --gpus-per-node=v100:4 and --tres-per-task=gres/gpu=4."""
    if found := _AMONG_RESOURCES.fullmatch(option):
        requests = [item for item in found[1].split(",") if re.match(rf"{_GPU}([:=]|$)", item)]
    elif found := _PER_WORKER.fullmatch(option) or _PER_JOB.fullmatch(option):
        requests = found[1].split(",")
    else:
        return 0
    ends = [re.split("[:=]", request)[-1] for request in requests]
    return sum(int(end) if end.isdecimal() else 1 for end in ends)
