"""`shoal apply`."""

from typing import Any

import click

from shoal.cli.options import with_options
from shoal.cli.placement import PLACEMENT_OPTIONS
from shoal.client.progress import say
from shoal.client.request.options import Options


@click.command
@click.option(
    "--filename",
    "-f",
    "files",
    multiple=True,
    required=True,
    metavar="FILE",
    help="Repeatable; - is standard input.",
)
@click.option("--dry-run", is_flag=True, help="Print what would be created; no cluster is needed.")
@with_options(PLACEMENT_OPTIONS)
def apply(files: tuple[str, ...], dry_run: bool, **given: Any) -> None:
    """Run what a file describes: ElasticJob, MPIJob, PyTorchJob, TrainingJob, ScaleOut or ScaleIn.

    A job that names an image goes to Kubernetes, unless --on says otherwise.

    Example: shoal apply -f job.yaml --on local
    """
    from shoal.api.applying import plan

    steps = [step for file in files for step in plan(file, Options(**given), say)]
    if dry_run:
        print("---\n".join(step.describe() for step in steps), end="")
        return
    for step in steps:
        print(step.take())


COMMANDS = (apply,)
