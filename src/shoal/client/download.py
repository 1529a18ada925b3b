"""Copying what a job has made, whether or not it still runs."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from shoal.client.handle import Handle
from shoal.common.checkpoint_format import layout, safetensors_file
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.manifest import DamageError
from shoal.common.job import output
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
    _lift_newest_weights(target, names, warn)
    return target


def zipped(folder: Path, out_dir: Path, name: str) -> Path:
    out_dir = out_dir.expanduser().absolute()
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:  # `out_dir` may be within `folder`.
        archive = shutil.make_archive(f"{scratch}/{name}", "zip", folder)
        # It is private from its first byte, since `out_dir` is /tmp by default.
        with tempfile.NamedTemporaryFile(dir=out_dir, prefix=f"{name}.", delete=False) as draft:
            shutil.copyfile(archive, draft.name)
    return Path(draft.name).replace(out_dir / f"{name}.zip")


def _lift_newest_weights(folder: Path, taken: list[str], warn: Callable[[str], None]) -> None:
    """To the top of the folder, each module's in one file. The script's own files stay."""
    catalog, root = Catalog(*output.open_filesystem(str(folder))), folder / layout.FOLDER
    for entry in catalog.current():
        try:
            files = catalog.verify(entry)
        except DamageError as error:
            warn(f"checkpoint {entry.folder} is damaged, and its weights are passed over: {error}")
            continue
        for name, paths in files.sources(entry.folder).items():
            if name not in (layout.STATE_FILE, *taken):
                safetensors_file.merge([root / path for path in paths], folder / Path(name).name)
        return
