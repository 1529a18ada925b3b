"""The fields of ElasticJob and MPIJob. The API server and `shoal apply` both check against them."""

from shoal.common.documents.schema import (
    ANYTHING,
    FLAG,
    QUANTITY,
    TEXT,
    WHOLE,
    choice,
    number,
    record,
    several,
    table,
)
from shoal.common.job.hosts import MAX_SLOTS
from shoal.common.job.spec import DEFAULT_MAX_WORKERS, MAX_NAME_LENGTH, MAX_PROCS, MAX_WORKERS
from shoal.common.job.status import State
from shoal.kubernetes.names import ELASTIC_JOB, MPI_JOB, Kind, Object

MAX_WORDS = 256
MAX_WORD_LENGTH = 1 << 14
MARK = "shoal"
"""A category of Shoal's own definitions, which tells its MPIJob from Kubeflow's."""


def _about(schema: Object, description: str, **more: object) -> Object:
    return schema | {"description": description, **more}


def _rules(*rules: tuple[str, str]) -> Object:
    return {"x-kubernetes-validations": [{"rule": r, "message": message} for r, message in rules]}


POD_TEMPLATE = ANYTHING | {"title": "PodTemplateSpec"}
_DURATION = QUANTITY | {"pattern": r"^(\d+(\.\d+)?(ms|[smhd])?)+$"}
_SIZE = number(1, MAX_WORKERS)
_FIXED = (
    *("command", "etjob", "image", "maxWorkers", "autoscale"),
    *("gpus", "procs", "shards", "outputDir"),
)
_READ_AT_THE_START = (
    *("env", "template", "workingDir", "bundle", "bundleSecrets"),
    *("maxRestarts", "livenessTimeout", "stepTimeout"),
)


def _is_unchanged(field: str) -> str:
    new, old = f"self.{field}", f"oldSelf.{field}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


def _minimum(spec: str) -> str:
    return f"(has({spec}.minWorkers) ? {spec}.minWorkers : 1)"


ELASTIC_SPEC = record(
    "command",
    command=_about(
        several(TEXT | {"maxLength": MAX_WORD_LENGTH}, minItems=1, maxItems=MAX_WORDS),
        "An argument list, or one line for sh.",
    ),
    etjob=_about(FLAG, "The command runs once, and calls horovodrun or torchrun."),
    image=_about(TEXT, "It must hold Shoal, with the kubernetes extra."),
    workers=_about(_SIZE, "How many there are to be.", default=1),
    minWorkers=_about(_SIZE, "With fewer, the job waits. It lets a plain program be resized."),
    maxWorkers=_about(_SIZE, "The limit for scaling out.", default=DEFAULT_MAX_WORKERS),
    autoscale=_about(FLAG, "The job finds its own size, and workers is where it begins."),
    gpus=_about(number(0, MAX_PROCS), "Devices per worker, with one process on each."),
    gpuResource=_about(TEXT, "What the cluster calls them. By default nvidia.com/gpu."),
    procs=_about(number(1, MAX_PROCS), "CPU processes per worker."),
    shards=_about(number(1, MAX_PROCS), "Processes that shard one replica of the model."),
    cpu=_about(QUANTITY, "Cores per worker."),
    memory=_about(QUANTITY, "Memory per worker."),
    env=_about(table(TEXT), "Variables for the command. `shoal apply` moves them to a Secret."),
    workingDir=_about(TEXT, "Where the command runs. By default the image's own."),
    outputDir=_about(TEXT, "A folder on a shared volume, or a URL. By default in the launcher."),
    maxRestarts=_about(WHOLE, "Recoveries in a row with no step between them."),
    livenessTimeout=_about(_DURATION, "A worker that is silent for longer is dropped."),
    stepTimeout=_about(_DURATION, "A replica that is stuck for longer is replaced."),
    suspend=_about(FLAG, "Stop between steps with a checkpoint, and free the workers."),
    ttlSecondsAfterFinished=_about(WHOLE, "Delete the job, and its files, this long after."),
    storage=_about(QUANTITY, "The size of the launcher's volume; 0 for none."),
    preemptiblePriorityClassName=_about(TEXT, "For the workers above the minimum."),
    template=_about(POD_TEMPLATE, "A worker's pod. Shoal runs in its first container."),
    launcherTemplate=_about(POD_TEMPLATE, "By default a worker's, without its resources."),
    launcherResources=_about(table(QUANTITY), "The launcher's, as both request and limit."),
    bundleSecrets=_about(several(TEXT), "Secrets with the files that `shoal submit` sent."),
    bundle=_about(several(TEXT), "ConfigMaps with such files."),
    uploadsPayload=_about(FLAG, "The launcher awaits a large function or model from Python."),
    checkedEdit=_about(TEXT, "`shoal apply` changes it with each edit that it has checked."),
) | _rules(
    (
        f"{_minimum('self')} <= self.workers && self.workers <= self.maxWorkers",
        "workers must be from minWorkers to maxWorkers",
    ),
    ("has(self.image) || has(self.template)", "an image is needed"),
    *(
        (_is_unchanged(name), f"{name} cannot be changed; delete the job, and submit it again")
        for name in _FIXED
    ),
    (
        f"{_minimum('self')} == {_minimum('oldSelf')}",
        "minWorkers cannot be changed; delete the job, and submit it again",
    ),
    (
        "has(self.storage) ? has(oldSelf.storage) && string(self.storage) == "
        "string(oldSelf.storage) : !has(oldSelf.storage)",
        "storage cannot be changed; delete the job, and submit it again",
    ),
)


def mpi_replicas(replicas: Object) -> Object:
    restarts = choice("Never", "OnFailure")
    return record("template", replicas=replicas, restartPolicy=restarts, template=POD_TEMPLATE)


RUN_POLICY = record(
    cleanPodPolicy=choice("None", "Running", "All"),
    backoffLimit=WHOLE,
    activeDeadlineSeconds=WHOLE,
    ttlSecondsAfterFinished=WHOLE,
    suspend=FLAG,
    managedBy=TEXT,
    schedulingPolicy=record(
        minAvailable=WHOLE,
        minResources=table(QUANTITY),
        queue=TEXT,
        priorityClass=TEXT,
        scheduleTimeoutSeconds=WHOLE,
    ),
)
MPI_SPEC = record(
    "mpiReplicaSpecs",
    slotsPerWorker=number(0, MAX_SLOTS),
    sshAuthMountPath=TEXT,
    mpiImplementation=choice("OpenMPI", "Intel", "MPICH"),
    launcherCreationPolicy=choice("AtStartup", "WaitForWorkersReady"),
    runLauncherAsWorker=FLAG,
    runPolicy=RUN_POLICY,
    mpiReplicaSpecs=record(
        "Launcher",
        Launcher=mpi_replicas(number(1, 1)),
        Worker=mpi_replicas(_SIZE) | {"required": ["template", "replicas"]},
    ),
)
MPI_NAME_LENGTH = 63 - len(f"-worker-{MAX_WORKERS - 1}")


def elastic_job_definition() -> Object:
    columns = {
        "Status": ("string", ".status.phase"),
        "Workers": ("integer", ".spec.workers"),
        "Running": ("integer", ".status.replicas"),
        "Step": ("integer", ".status.job.step"),
    }
    name = rf"[a-z0-9-]{{1,{MAX_NAME_LENGTH}}}"
    definition = _definition(ELASTIC_JOB, ELASTIC_SPEC, name, columns, ".spec.workers")
    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    schema["properties"]["status"]["properties"]["job"] = ANYTHING | record(status=TEXT)
    schema |= _rules_for_edits()
    return definition


def _rules_for_edits() -> Object:
    """All of a job's pods must run the same. A rule cannot look into a template, so it takes
    `shoal apply`'s word for an edit that only places them otherwise."""
    is_checked = f"has(self.spec.checkedEdit) && !{_is_unchanged('spec.checkedEdit')}"
    is_running = (
        "has(oldSelf.status) && has(oldSelf.status.job) && has(oldSelf.status.job.status) && "
        f"oldSelf.status.job.status in {[state.value for state in State if state.is_active]}"
    )
    is_etjob = "has(self.spec.etjob) && self.spec.etjob"
    is_the_same = " && ".join(_is_unchanged(f"spec.{field}") for field in _READ_AT_THE_START)
    launcher_is_the_same = _is_unchanged("spec.launcherTemplate")
    fields, cure = ", ".join(_READ_AT_THE_START), "`shoal apply` can change a template's placement"
    return _rules(
        (
            f"{is_checked} || {is_etjob} || !({is_running}) || {is_the_same}",
            f"a change to {fields} would not reach a running job's pods; suspend it first ({cure})",
        ),
        (
            f"{is_checked} || !({is_etjob}) || {is_the_same} && {launcher_is_the_same}",
            f"a change to {fields} or launcherTemplate would not reach an etjob's pods; delete "
            f"the job, and submit it again ({cure})",
        ),
    )


def mpi_job_definition() -> Object:
    workers = ".spec.mpiReplicaSpecs.Worker.replicas"
    columns = {"Status": ("string", ".status.phase"), "Workers": ("integer", workers)}
    name = rf"[a-z][a-z0-9-]{{0,{MPI_NAME_LENGTH - 1}}}"
    return _definition(MPI_JOB, MPI_SPEC, name, columns, workers)


def _definition(
    kind: Kind, spec: Object, name: str, columns: dict[str, tuple[str, str]], size: str
) -> Object:
    status = ANYTHING | record(phase=TEXT, replicas=WHOLE, selector=TEXT)
    metadata = record(name=TEXT | {"pattern": f"^{name}$"})
    version = {
        "name": kind.api_version.rpartition("/")[2],
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": record("spec", metadata=metadata, spec=spec, status=status)},
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": size,
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": title, "type": type_, "jsonPath": path}
            for title, (type_, path) in (
                columns | {"Age": ("date", ".metadata.creationTimestamp")}
            ).items()
        ],
    }
    return Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "").make(
        {"name": f"{kind.plural}.{kind.group}"},
        spec={
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.name, "plural": kind.plural, "categories": [MARK]},
            "versions": [version],
        },
    )


def is_shoals(resources: tuple[Object, ...]) -> bool:
    """Whether the MPIJob among a cluster's resources is Shoal's. Applying Kubeflow's definition
    over it may leave the category, but replaces the subresources."""
    known = {resource["name"]: resource for resource in resources}
    categories = known.get(MPI_JOB.plural, {}).get("categories", ())
    return MARK in categories and f"{MPI_JOB.plural}/scale" in known
