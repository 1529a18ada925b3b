"""Copying what a job has made, whether or not it still runs."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from shoal.client.handle import Handle
from shoal.common.checkpoint_format import layout, manifest
from shoal.common.job import output
from shoal.common.metrics import writer
from shoal.errors import ShoalError, UsageError


def download(job: Handle, out_dir: Path, warn: Callable[[str], None]) -> Path:
    """Returns a folder, named after the job, with its output, checkpoints, log and status."""
    status = job.status()
    if status.output_is_lost:
        raise ShoalError(f"the output of job {job.name} was lost with its launcher pod")
    target = out_dir.resolve() / job.name
    if not output.is_url(status.output_dir) and target.is_relative_to(status.output_dir):
        raise UsageError(f"{target} is the job's own output; choose another --out-dir")
    if target.exists() and any(target.iterdir()) and not (target / "status.json").exists():
        raise UsageError(f"{target} holds other files; choose another --out-dir")
    filesystem, root = job.open_output()
    target.mkdir(parents=True, exist_ok=True)
    (target / "status.json").write_bytes(msgspec.json.format(msgspec.json.encode(status)))
    with (target / "job.log").open("w") as file:
        file.writelines(f"{line.show()}\n" for line in job.log().read())
    try:
        names = [path.removeprefix(f"{root}/") for path in filesystem.find(root)]
        for name in layout.without_unfinished(names):
            if not name.startswith(".") and ".." not in Path(name).parts:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                # A running job prunes its old checkpoints, possibly this one.
                with contextlib.suppress(FileNotFoundError):
                    filesystem.get_file(f"{root}/{name}", str(target / name))
    except Exception as error:  # Each file system has errors of its own.
        raise ShoalError(f"cannot download from {status.output_dir}: {error}") from error
    is_empty = all(name.startswith(".") or name in writer.FILES for name in names)
    is_a_folder = not (status.namespace or output.is_url(status.output_dir))
    if (
        is_empty
        and is_a_folder
        and not status.leader_shares_output
        and status.leader_node not in ("", socket.gethostname())
    ):
        raise ShoalError(
            f"the results are on {status.leader_node}, which does not share {status.output_dir}; "
            "copy that folder from there, or download on that host"
        )
    if newest := _newest_whole(target, warn):
        for weights in newest.glob("*.safetensors"):
            if weights.name != layout.STATE_FILE and weights.name not in names:
                shutil.copyfile(weights, target / weights.name)
    return target


def zipped(folder: Path, out_dir: Path, name: str) -> Path:
    out_dir = out_dir.expanduser().absolute()
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:  # `out_dir` may be within `folder`.
        archive = shutil.make_archive(f"{scratch}/{name}", "zip", folder)
        return Path(shutil.move(archive, out_dir / f"{name}.zip"))


def _newest_whole(folder: Path, warn: Callable[[str], None]) -> Path | None:
    paths = folder.glob(f"{layout.FOLDER}/*")
    for _, path in sorted(
        ((at, p) for p in paths if (at := layout.position(p.name))), reverse=True
    ):
        try:
            manifest.verify(path)
        except manifest.DamageError as error:
            warn(f"checkpoint {path.name} is damaged, and its weights are passed over: {error}")
        else:
            return path
    return None
