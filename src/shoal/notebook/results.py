"""What a FabricModel job leaves, and bringing it here."""

import io
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from shoal.api import functions
from shoal.client.download import zipped
from shoal.client.handle import Handle
from shoal.errors import ShoalError, UsageError

NAME_PREFIX = "fabric"
CALLBACKS_FILE = "model/train/callbacks.pth"


def weight_files(label: str) -> tuple[str, str]:
    """The model's and the optimizer's, within the job's output."""
    stem = f"model/train/model_epoch_{label}"
    return f"{stem}.pth", f"{stem}_optimizer_state.pth"


def final_states(job: Handle) -> list[Any]:
    filesystem, root = job.open_output()
    try:
        files = [
            filesystem.cat_file(f"{root}/{name}")
            for name in (*weight_files("final"), CALLBACKS_FILE)
        ]
    except FileNotFoundError as error:
        raise ShoalError(
            f"job {job.name} has left no weights in {job.status().output_dir}"
        ) from error
    return [torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) for data in files]


def download(out_dir: str | os.PathLike[str] = "/tmp", job_id: str | None = None) -> str:
    """Write a job's results to `out_dir`/`job_id`.zip, and print and return that path.

    By default the job is the latest that a FabricModel has named.
    """
    own = (
        (job for job in functions.jobs() if job.name.startswith(f"{NAME_PREFIX}-"))
        if job_id is None
        else None
    )
    if (job := next(own, None) if own else functions.get(job_id or "")) is None:
        raise UsageError("no FabricModel job was found; call train() first, or give a job_id")
    with tempfile.TemporaryDirectory() as scratch:
        return announced(zipped(job.download(scratch), Path(out_dir), job.name))


def announced(path: Path) -> str:
    print(path)
    return str(path)
