"""MPIJob, in each of its versions."""

import math
import re
import shutil

from shoal.common.documents.document import Document
from shoal.common.documents.schema import TEXT, WHOLE, Schema, choice, number, record
from shoal.common.job.hosts import MAX_SLOTS
from shoal.common.job.spec import MAX_WORKERS
from shoal.kubernetes import names, schemas
from shoal.kubernetes.manifests import containers
from shoal.kubernetes.names import Object, dig

_MOVED = ("cleanPodPolicy", "backoffLimit", "activeDeadlineSeconds", "schedulingPolicy")
_IMPLEMENTATIONS = {"OpenMPI": "OpenMPI", "IntelMPI": "Intel", "MPICH": "MPICH"}
_POLICY = schemas.RUN_POLICY["properties"]
_ANY_RESTARTS = {"restartPolicy": choice("Never", "OnFailure", "Always", "ExitCode")}
_OLD_REPLICAS = record(
    "template", **schemas.mpi_replicas(number(1, MAX_WORKERS))["properties"] | _ANY_RESTARTS
)
_OLD = record(
    "mpiReplicaSpecs",
    **schemas.MPI_SPEC["properties"]
    | {name: _POLICY[name] for name in _MOVED}
    | {"mainContainer": TEXT, "mpiDistribution": choice(*_IMPLEMENTATIONS)}
    | {"mpiReplicaSpecs": record("Launcher", Launcher=_OLD_REPLICAS, Worker=_OLD_REPLICAS)},
)
_OLDEST = record(
    "template",
    **dict.fromkeys(("gpus", "replicas"), number(1, MAX_WORKERS)),
    **dict.fromkeys(("gpusPerNode", "slotsPerWorker"), number(1, MAX_SLOTS)),
    backoffLimit=WHOLE,
    activeDeadlineSeconds=WHOLE,
    template=schemas.POD_TEMPLATE,
)
VERSIONS: dict[str, Schema] = {
    names.MPI_JOB.api_version: schemas.MPI_SPEC,
    "kubeflow.org/v1": _OLD,
    "kubeflow.org/v1alpha2": _OLD,
    "kubeflow.org/v1alpha1": _OLDEST,
}
_RANKS = re.compile(
    r"(?:mpirun|mpiexec|horovodrun)\b.*?\s--?(?:np|n|num-proc)[\s=]+(\d{1,9})\b", re.DOTALL
)


def read(document: Document, body: Object) -> Object:
    """As v2beta1."""
    if not re.fullmatch(
        rf"[a-z][a-z0-9-]{{0,{schemas.MPI_NAME_LENGTH - 1}}}", body["metadata"]["name"]
    ):
        rule = f"start with a letter, and have at most {schemas.MPI_NAME_LENGTH} characters"
        raise document.error(("metadata", "name"), f"an MPIJob's name must {rule}")
    if "template" in body["spec"]:
        containers.check_template(
            document, body["spec"]["template"], ("spec", "template"), needs_image=True
        )
    if body["apiVersion"] != names.MPI_JOB.api_version:
        body = _converted(document, body)
    spec = body["spec"]
    for role, replicas in spec["mpiReplicaSpecs"].items():
        place = "spec", "mpiReplicaSpecs", role, "template"
        containers.check_template(document, replicas["template"], place, needs_image=True)
    _check_ranks(document, spec)
    return body


def as_an_elastic_job(document: Document, spec: Object, on: str) -> Object:
    """For a place with no pods: the launcher's command runs once, and has the workers' slots."""
    launcher = spec["mpiReplicaSpecs"]["Launcher"]["template"]
    worker, slots = spec["mpiReplicaSpecs"].get("Worker", {}), spec.get("slotsPerWorker") or 1
    place = "spec", "mpiReplicaSpecs", "Launcher", "template"
    command = containers.command_of(document, launcher, place)
    fields: Object = {"command": command, "etjob": True, "workers": worker.get("replicas", 1)}
    fields |= {"launcherTemplate": launcher, "template": worker.get("template", {})}
    if not re.search(r"\bmpi(run|exec)\b", " ".join(command)):
        return fields | (containers.accelerators_of(fields["template"]) or {"procs": slots})
    if on != "local" or not (shutil.which("mpirun") or shutil.which(command[0])):
        raise document.error(place, "off Kubernetes, this needs mpirun installed, and --on local")
    settings = {"rmaps_base_oversubscribe": 1, "orte_set_default_slots": fields["workers"] * slots}
    return fields | {"env": {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}}


def _converted(document: Document, body: Object) -> Object:
    spec = _from_the_oldest(body["spec"]) if "template" in body["spec"] else body["spec"]
    moved = {name: spec[name] for name in _MOVED if name in spec}
    if "mpiDistribution" in spec:
        spec = {"mpiImplementation": _IMPLEMENTATIONS[spec["mpiDistribution"]], **spec}
    if "mainContainer" in spec:
        text = "mainContainer has no effect: the first container runs the command"
        document.warnings.append(document.at(("spec", "mainContainer"), text))
    spec = {name: spec[name] for name in schemas.MPI_SPEC["properties"] if name in spec}
    if moved:
        spec["runPolicy"] = moved | spec.get("runPolicy", {})
    for replicas in spec["mpiReplicaSpecs"].values():
        replicas.setdefault("replicas", 1)
        if replicas.get("restartPolicy") in ("Always", "ExitCode"):
            replicas["restartPolicy"] = "OnFailure"
    text = f"converted from {body['apiVersion']}; workers are now reached by ssh, and need sshd"
    document.warnings.append(document.at(("apiVersion",), text))
    annotations = body["metadata"].get("annotations", {}) | {names.SLOTS_ANNOTATION: "true"}
    return names.MPI_JOB.make(body["metadata"] | {"annotations": annotations}, spec=spec)


def _from_the_oldest(spec: Object) -> Object:
    """It has one template, and counts either GPUs or workers."""
    template, first = spec["template"], containers.first_container(spec["template"])
    each = min(spec.get("gpus", 0), spec.get("gpusPerNode", 8))
    resources = first.get("resources", {})
    if each:
        resources = resources | {"limits": resources.get("limits", {}) | {"nvidia.com/gpu": each}}

    def having(resources: Object) -> Object:
        pod = template["spec"] | {"containers": [first | {"resources": resources}]}
        return {**template, "spec": pod}

    worker = containers.without_command(having(resources))
    count = math.ceil(spec["gpus"] / each) if each else spec.get("replicas", 1)
    roles = {
        "Launcher": {"template": having({})},
        "Worker": {"replicas": count, "template": worker},
    }
    slots = containers.accelerators_of(worker).get("gpus") or 1
    return {"slotsPerWorker": slots, **spec, "mpiReplicaSpecs": roles}


def _check_ranks(document: Document, spec: Object) -> None:
    launcher = containers.first_container(spec["mpiReplicaSpecs"]["Launcher"]["template"])
    found = _RANKS.search(" ".join(launcher.get("command", []) + launcher.get("args", [])))
    hosts = dig(spec, "mpiReplicaSpecs", "Worker", "replicas", default=0)
    hosts, slots = hosts + spec.get("runLauncherAsWorker", False), spec.get("slotsPerWorker", 1)
    if found and int(found[1]) > hosts * slots > 0:
        place = (
            "spec",
            "mpiReplicaSpecs",
            "Launcher",
            "template",
            "spec",
            "containers",
            0,
            "command",
        )
        text = (
            f"-np {found[1]} is more than the {hosts * slots} slots of {hosts} replicas x "
            f"{slots} slotsPerWorker; raise those, or lower -np"
        )
        document.warnings.append(document.at(place, text))
