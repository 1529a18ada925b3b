"""The options that say where a job's workers go. Each has a field of its name in `Options`."""

import click

from shoal.cli.options import CLUSTER_OPTIONS, HOST_OPTIONS, PLACE, Decorator, duration
from shoal.client.request.options import PREEMPTIBLE_FLAGS, SBATCH_FLAGS


def _for_pods(*flags: str, metavar: str, help: str, multiple: bool = True) -> Decorator:
    return click.option(*flags, metavar=metavar, multiple=multiple, help=f"For Kubernetes: {help}")


SLURM_OPTIONS = (
    *(click.option(f"--{flag}", help=f"For Slurm: sbatch's --{flag}.") for flag in SBATCH_FLAGS),
    *(
        click.option(f"--preemptible-{flag}", help=f"For Slurm: the {flag} above the minimum.")
        for flag in PREEMPTIBLE_FLAGS
    ),
    click.option("--setup", metavar="FILE|LINE", help="For Slurm: runs before each worker."),
    click.option("--sbatch", multiple=True, metavar="OPTION", help="Any other; repeatable."),
    click.option(
        "--submit-host", metavar="HOST", help="For Slurm: where nodes call sbatch, by ssh."
    ),
    click.option(
        "--container-runtime",
        metavar="apptainer|singularity|pyxis",
        help="For Slurm: what runs the workers in --image.",
    ),
)
DATA_DIR = click.option(
    "--data-dir", metavar="/PATH[:/PATH]", multiple=True, help="A node's folder for --image to see."
)
PLACEMENT_OPTIONS = (
    click.option("--on", type=PLACE, help="[default: as the other options imply]"),
    *HOST_OPTIONS,
    *SLURM_OPTIONS,
    *CLUSTER_OPTIONS,
    _for_pods("--sync", metavar="PATH", help="a file or folder to send with the job."),
)
POD_OPTIONS = (
    click.option("--priority", "-p", help="A number in the pool; on Kubernetes, a priority class."),
    _for_pods("--data", "-d", metavar="CLAIM:/PATH", help="a volume to mount."),
    DATA_DIR,
    _for_pods("--label", "-l", metavar="KEY=VALUE", help="on the job and its pods."),
    _for_pods("--annotation", "-a", metavar="KEY=VALUE", help="on the job and its pods."),
    _for_pods("--selector", metavar="KEY=VALUE", help="a label that nodes must have."),
    _for_pods("--toleration", metavar="KEY[=VALUE][:EFFECT]|all", help="a taint to put up with."),
    _for_pods("--device", metavar="RESOURCE=AMOUNT", help="any other resource, per worker."),
    _for_pods("--image-pull-secret", metavar="NAME", help="a registry's Secret."),
    *(
        _for_pods(*flags.split(), metavar=metavar, help=text, multiple=False)
        for flags, metavar, text in (
            ("--image-pull-policy", "POLICY", "Always, IfNotPresent or Never."),
            ("--gpu-resource", "RESOURCE", "what --gpus counts.  [default: nvidia.com/gpu]"),
            ("--preemptible-priority", "CLASS", "that of the workers above the minimum."),
            ("--service-account", "NAME", "the pods' account."),
            ("--storage", "SIZE", "the launcher's volume, or 0.  [default: 10Gi]"),
        )
    ),
    duration("--ttl-after-finished", default=None, help="For Kubernetes: then delete the job."),
)
