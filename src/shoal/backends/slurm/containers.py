"""Workers in containers, through Apptainer or Pyxis.

The agent and its replicas run in the image. The coordinator runs outside it, since it needs
Slurm's commands.
"""

import re
from pathlib import Path

from shoal.common.checkpoint_format.layout import START_VARIABLE
from shoal.common.job import output
from shoal.common.job.spec import JobSpec
from shoal.common.job.store import JobFolder
from shoal.errors import UsageError

RUNTIMES = ("apptainer", "singularity", "pyxis")
PYTHON = "python3"
"""The image's own."""


def check(spec: JobSpec) -> None:
    assert spec.container is not None
    flag = f"--container-runtime {spec.container.runtime}"
    if spec.container.runtime not in RUNTIMES:
        raise UsageError(f"{flag} is not available; choose from {', '.join(RUNTIMES)}")
    if not spec.image or spec.image.startswith("-"):
        raise UsageError(f"{flag} needs --image, with the name or the file of one that has Shoal")
    if spec.is_etjob:
        raise UsageError(
            f"{flag} cannot hold a command that starts its own replicas; give the program itself, "
            "as in: -- python train.py"
        )
    # Neither has a way to quote these. Pyxis hands its mounts on as lines of an fstab.
    unfit = r"[,:\\\s]" if spec.container.runtime == "pyxis" else r"[,:\\\n]"
    for mount in _mounts(spec, JobFolder.named(spec.name)):
        for path in mount:
            if found := re.search(unfit, path):
                raise UsageError(f"{flag} cannot mount {path!r}, since it has {found[0]!r}")


def for_srun(spec: JobSpec, folder: JobFolder, module: str, *arguments: str) -> list[str]:
    """The end of an srun command that runs one of Shoal's modules in the job's image."""
    assert spec.container is not None and spec.image is not None
    mounts = ",".join(f"{source}:{target}" for source, target in _mounts(spec, folder))
    if spec.container.runtime == "pyxis":
        options = {"image": spec.image, "mounts": mounts, "workdir": spec.working_dir}
        runtime = [f"--container-{name}={value}" for name, value in options.items()]
    else:
        flags = [f"--bind={mounts}", f"--pwd={spec.working_dir}", *["--nv"] * bool(spec.gpus)]
        runtime = [spec.container.runtime, "exec", *flags, spec.image]
    return [*runtime, PYTHON, "-P", "-m", module, *arguments]


def locate_image(image: str) -> str:
    """A file's path is made absolute. Anything else is a name for the runtime."""
    path = Path(image[:255]).expanduser()
    return str(path.absolute()) if image and path.exists() else image


def _mounts(spec: JobSpec, folder: JobFolder) -> list[tuple[str, str]]:
    assert spec.container is not None
    own = (str(folder.path), spec.working_dir, spec.output_dir, spec.env.get(START_VARIABLE))
    mounts = {(path, path) for path in own if path and not output.is_url(path)}
    # A folder comes before those within it, which it would otherwise hide.
    return sorted({*mounts, *spec.container.mounts}, key=lambda mount: mount[::-1])
