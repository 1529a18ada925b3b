"""What a FabricModel job leaves, and bringing it here."""

import io
import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

from shoal.api import functions
from shoal.client.download import zipped
from shoal.client.handle import Handle
from shoal.common.units import list_some
from shoal.errors import ShoalError, UsageError

NAME_PREFIX = "fabric"
CALLBACKS_FILE = "model/train/callbacks.pth"
LOSS_FILE = "model/train/loss_function.pth"
ONNX_FILE = "model/train/model_epoch_final.onnx"
REQUESTED_FILE = "model/train/requested.json"
"""The files that `train` was asked for, each with why it could not be written, if that is known."""

_MOST_NAMED = 6
_UNKNOWN_CAUSE = "the replica that led then could not write it, or its host is out of reach"


def weight_files(label: str) -> tuple[str, str]:
    """The model's and the optimizer's, within the job's output."""
    stem = f"model/train/model_epoch_{label}"
    return f"{stem}.pth", f"{stem}_optimizer_state.pth"


def final_states(job: Handle) -> list[Any]:
    """The model's, the optimizer's, the callbacks', and the loss function's if it has any."""
    filesystem, root = job.open_output()
    names = [*weight_files("final"), CALLBACKS_FILE]
    names += [LOSS_FILE] * filesystem.exists(f"{root}/{LOSS_FILE}")
    try:
        files = [filesystem.cat_file(f"{root}/{name}") for name in names]
    except FileNotFoundError as error:
        raise ShoalError(
            f"job {job.name} has left no weights in {job.status().output_dir}"
        ) from error
    return [torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) for data in files]


def check_complete(filesystem: Any, root: str, job: str) -> None:
    """By looking at the files, since a leader that died while it wrote one has told nobody."""
    try:
        requested: dict[str, str] = json.loads(filesystem.cat_file(f"{root}/{REQUESTED_FILE}"))
    except FileNotFoundError:  # The job was ended by a release that kept no list.
        return
    missing = [n for n, cause in requested.items() if cause or not _is_whole(filesystem, root, n)]
    if missing:
        names = list_some([Path(name).name for name in missing], _MOST_NAMED)
        cause = next(filter(None, map(requested.get, missing)), _UNKNOWN_CAUSE)
        raise ShoalError(
            f"the model is trained and has its weights, but job {job} lacks {names}: "
            f"{cause}.\ndownload() gives the rest; for those files, mend that and train again"
        )


def _is_whole(filesystem: Any, root: str, name: str) -> bool:
    try:
        with filesystem.open(f"{root}/{name}", "rb") as file:
            return name == ONNX_FILE or zipfile.is_zipfile(file)  # A zip's index is at its end.
    except OSError:
        return False


def download(out_dir: str | os.PathLike[str] = "/tmp", job_id: str | None = None) -> str:
    """Write a job's results to `out_dir`/`job_id`.zip, and print and return that path.

    By default the job is the latest that a FabricModel has named.
    """
    if job_id is None:
        job = next((j for j in functions.jobs() if j.name.startswith(f"{NAME_PREFIX}-")), None)
    else:
        job = functions.get(job_id)
    if job is None:
        raise UsageError("no FabricModel job was found; call train() first, or give a job_id")
    with tempfile.TemporaryDirectory() as scratch:
        return announced(zipped(job.download(scratch), Path(out_dir), job.name))


def announced(path: Path) -> str:
    print(path)
    return str(path)
