"""et-operator's TrainingJob and Kubeflow's PyTorchJob, as the fields of an ElasticJob."""

import re

from shoal.common.documents.document import Document
from shoal.common.documents.schema import (
    ANYTHING,
    FLAG,
    QUANTITY,
    TEXT,
    WHOLE,
    Schema,
    number,
    record,
    several,
)
from shoal.common.job.spec import DEFAULT_MAX_WORKERS, MAX_PROCS, MAX_WORKERS
from shoal.compat.torchrun import flags
from shoal.errors import UsageError
from shoal.kubernetes import schemas, work
from shoal.kubernetes.manifests import containers
from shoal.kubernetes.names import Object

_PROCS_VARIABLE = "PET_NPROC_PER_NODE"
_SIZE = number(1, MAX_WORKERS)
_BOUNDS: dict[str, Schema] = {"minReplicas": _SIZE, "maxReplicas": _SIZE}
_REPLICAS = {"replicas": WHOLE, "restartPolicy": TEXT, "template": schemas.POD_TEMPLATE}
_ROLE = record("template", **_REPLICAS)

TRAINING_JOB = record(
    "etReplicaSpecs",
    etReplicaSpecs=record(
        "launcher", "worker", launcher=_ROLE, worker=record("template", **_REPLICAS, **_BOUNDS)
    ),
    slotsPerWorker=number(1, MAX_PROCS),
    backoffLimit=WHOLE,
    **dict.fromkeys(("cleanPodPolicy", "restartPolicy", "launcherAttachMode"), TEXT),
)
PYTORCH_JOB = record(
    "pytorchReplicaSpecs",
    pytorchReplicaSpecs=record(Master=_ROLE, Worker=_ROLE),
    nprocPerNode=TEXT,
    runPolicy=schemas.RUN_POLICY,
    elasticPolicy=record(
        **_BOUNDS,
        **dict.fromkeys(("rdzvBackend", "rdzvHost", "rdzvId"), TEXT),
        rdzvPort=WHOLE,
        rdzvConf=several(ANYTHING),
        standalone=FLAG,
        nProcPerNode=QUANTITY,
        maxRestarts=WHOLE,
        metrics=several(ANYTHING),
    ),
)


def training_job(document: Document, spec: Object) -> Object:
    roles, place = spec["etReplicaSpecs"], ("spec", "etReplicaSpecs")
    for role, replicas in roles.items():
        containers.check_template(document, replicas["template"], (*place, role), needs_image=True)
    launcher, worker = roles["launcher"]["template"], roles["worker"]
    size = worker.get("replicas", 1)
    devices = containers.accelerators_of(worker["template"])
    return {
        "etjob": True,
        "command": containers.command_of(document, launcher, (*place, "launcher")),
        "workers": size,
        **({"minWorkers": worker["minReplicas"]} if "minReplicas" in worker else {}),
        "maxWorkers": worker.get("maxReplicas", max(size, DEFAULT_MAX_WORKERS)),
        "template": containers.without_command(worker["template"]),
        "launcherTemplate": containers.without_command(launcher),
        **(devices or {"procs": spec.get("slotsPerWorker", 1)}),
    }


def pytorch_job(document: Document, spec: Object) -> Object:
    roles, policy = spec["pytorchReplicaSpecs"], spec.get("elasticPolicy", {})
    role, run_policy = "Worker" if "Worker" in roles else "Master", spec.get("runPolicy", {})
    place = "spec", "pytorchReplicaSpecs", role
    if not roles:
        raise document.error(place, "pytorchReplicaSpecs needs a Worker or a Master")
    template = roles[role]["template"]
    containers.check_template(document, template, place, needs_image=True)
    if (master := roles.get("Master", roles[role])["template"]) != template:
        if differing := work.differences(master, template):
            raise document.error(
                (*place[:2], "Master"),
                f"Master differs from Worker in {', '.join(differing)}, and all workers run one "
                "template; make them alike, and let the program ask for its RANK",
            )
        _warn(document, (*place[:2], "Master"), "all workers are alike, and get Worker's template")
    if "metrics" in policy:
        _warn(document, ("spec", "elasticPolicy", "metrics"), "no autoscaler is made for metrics")
    size = sum(replicas.get("replicas", 1) for replicas in roles.values())
    fields = {
        "workers": size,
        "minWorkers": policy.get("minReplicas", size),
        "maxWorkers": policy.get("maxReplicas", size),
        "maxRestarts": policy.get("maxRestarts", run_policy.get("backoffLimit", 3)),
        "template": containers.without_command(template),
        **{
            key: run_policy[key]
            for key in ("suspend", "ttlSecondsAfterFinished")
            if key in run_policy
        },
        **containers.accelerators_of(template),
    }
    command = containers.command_of(document, template, place)
    given = policy.get("nProcPerNode", spec.get("nprocPerNode"))
    procs = str(given or 1)
    if command[0] == "torchrun":
        try:
            command, procs = _without_torchrun(command[1:], procs)
        except UsageError as error:
            raise document.error(place, str(error)) from error
    elif re.search(r"\btorchrun\b", " ".join(command)):
        _warn(document, place, "this line calls torchrun, so it runs once, on the launcher")
        fields["etjob"] = True
        if _PROCS_VARIABLE not in containers.variables_of(template):
            fields["env"] = {_PROCS_VARIABLE: str(given or "auto")}
    if procs.isdecimal() and "gpus" not in fields:
        fields["procs"] = int(procs)
    return fields | {"command": command}


def _without_torchrun(arguments: list[str], procs: str) -> tuple[list[str], str]:
    """Shoal gives each replica torchrun's variables itself."""
    # The operator that the file was written for would have filled these in.
    arguments = [re.sub(r"\$\((PET_\w+|WORLD_SIZE|RANK|MASTER_PORT)\)", "1", a) for a in arguments]
    options = flags.parse(arguments, {_PROCS_VARIABLE: procs})
    python = [] if options.no_python else ["python", "-u", *["-m"] * options.module]
    return [*python, *options.command], options.nproc_per_node


def _warn(document: Document, place: tuple[str, ...], text: str) -> None:
    document.warnings.append(document.at(place, text))
