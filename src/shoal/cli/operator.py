"""`shoal operator`."""

import contextlib
import re
import signal
import sys

import click

from shoal.cli.options import DEBUG
from shoal.cli.pod import as_a_first_process
from shoal.client.progress import say
from shoal.errors import ShoalError, UsageError


def _check_scheduler(_context: object, _option: object, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise UsageError(f"--gang-scheduling {name!r} is not a scheduler's name, such as volcano")
    if name == "kueue":
        raise UsageError(
            "Kueue is no scheduler, and needs no PodGroup; leave --gang-scheduling out"
        )
    return name


_GANG_SCHEDULING = click.option(
    "--gang-scheduling",
    metavar="SCHEDULER",
    callback=_check_scheduler,
    help="Give each job a PodGroup: for volcano, or a scheduler with the coscheduling plugin.",
)


@click.group
def operator() -> None:
    """Install or run the Kubernetes operator for ElasticJob and MPIJob.

    Example: shoal operator manifests --image IMAGE | kubectl apply -f -
    """


@operator.command
@click.option("--image", help="One with Shoal and its kubernetes extra.")
@click.option("--namespace", "-n", help="Run in this one, and serve no other.")
@click.option("--crds/--no-crds", default=True, help="Whether to print the resource definitions.")
@click.option(
    "--mpijob/--no-mpijob",
    default=None,
    help="Whether to define MPIJob.  [default: unless the current cluster has Kubeflow's]",
)
@_GANG_SCHEDULING
@DEBUG
def manifests(
    image: str | None,
    namespace: str | None,
    crds: bool,
    mpijob: bool | None,
    gang_scheduling: str | None,
) -> None:
    """Print the manifests that install the operator. Without --image, only the definitions.

    Example: shoal operator manifests --image IMAGE | kubectl apply -f -
    """
    from shoal.common.documents.writing import to_yaml
    from shoal.kubernetes import syntax
    from shoal.kubernetes.names import Kind
    from shoal.kubernetes.operator import install
    from shoal.kubernetes.pod_options import IMAGE

    if image is not None and not IMAGE.fullmatch(image):
        raise UsageError(f"--image {image!r} is not an image's name")
    syntax.check_metadata({"namespace": namespace})
    objects = []
    if crds:
        objects += install.definitions(with_mpi_job=_is_free() if mpijob is None else mpijob)
    if image is None:
        say("without --image, this holds the resource definitions and no operator")
    else:
        home = namespace or install.USUAL_NAMESPACE
        objects += [] if namespace else [Kind("v1", "Namespace", "").make({"name": home})]
        objects += install.deployment(image, home, gang_scheduling, is_cluster_wide=not namespace)
    print("---\n".join(map(to_yaml, objects)), end="")


def _is_free() -> bool:
    """Applying Shoal's definition of MPIJob would replace another operator's."""
    with contextlib.suppress(UsageError):  # There is no cluster to ask.
        from shoal.kubernetes import schemas
        from shoal.kubernetes.api import Api

        try:
            api = Api()
            versions = [api.resources(f"kubeflow.org/{version}") for version in ("v2beta1", "v1")]
        except UsageError:
            raise
        except ShoalError as error:
            raise ShoalError(f"{error}; give --mpijob or --no-mpijob") from error
        is_defined = any(known["name"] == "mpijobs" for found in versions for known in found)
        if is_defined and not schemas.is_shoals(versions[0]):
            say("the cluster has Kubeflow's MPIJob, so those jobs are left to its operator")
            return False
    return True


@operator.command
@click.option("--namespace", "-n", help="Serve this one only.")
@_GANG_SCHEDULING
@DEBUG
def run(namespace: str | None, gang_scheduling: str | None) -> None:
    """Run the operator: in its pod, or here with your kubeconfig.

    Example: shoal operator run --namespace research
    """
    from shoal.kubernetes.api import Api
    from shoal.kubernetes.operator.loop import Operator

    as_a_first_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    Operator(Api(), namespace, gang_scheduling).run()


COMMANDS = (operator,)
