"""A job as an ElasticJob: its spec, and the status that its launcher and the operator write."""

from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shoal.common.job.spec import JobSpec
from shoal.common.job.status import Instance, JobStatus, State
from shoal.common.job.term import KeptSize, WorkerRecord
from shoal.errors import UsageError
from shoal.kubernetes import variables
from shoal.kubernetes.names import ELASTIC_JOB, Object
from shoal.kubernetes.pods import PodReport
from shoal.kubernetes.schemas import MAX_WORD_LENGTH, MAX_WORDS

DEFAULT_GPU = "nvidia.com/gpu"
_NO_OPERATOR = "no operator has taken it up yet; see `shoal operator --help`"


class ResourceStatus(Struct, frozen=True):
    """An ElasticJob's status. Each writer has fields of its own, so they never conflict."""

    # By the launcher.
    job: JobStatus | None = None
    roster: list[WorkerRecord] = []
    """The workers that should have a pod. With `term` and `kept`, all that a new launcher needs."""
    term: int = 0
    kept: KeptSize | None = None
    incumbent: str = ""
    """The pod that may write these."""

    # By the operator.
    launcher: PodReport | None = None
    pods: list[PodReport] = []
    failure: str = ""
    """Why no launcher will ever run."""

    @classmethod
    def of(cls, resource: Object) -> "ResourceStatus":
        return msgspec.convert(resource.get("status", {}), cls, str_keys=True)


def to_resource(spec: JobSpec, bundle: list[str], secret: str = "") -> Object:
    """It refers to `secret` for the values of the job's variables."""
    pods, private = spec.pods, variables.private(spec.env, is_etjob=spec.is_etjob)
    assert pods is not None
    if len(spec.command) > MAX_WORDS or max(map(len, spec.command)) > MAX_WORD_LENGTH:
        raise UsageError(
            f"the command is over the limit of {MAX_WORDS} words of {MAX_WORD_LENGTH >> 10} KiB; "
            "put it in a script"
        )
    secret = secret or variables.secret_name(spec.name)
    template = variables.with_references(pods.template, secret, private)
    launchers = pods.launcher_template and variables.with_references(
        pods.launcher_template, secret, private
    )
    fields = {
        "command": list(spec.command),
        "etjob": spec.is_etjob or None,
        "image": spec.image,
        "workers": spec.workers,
        "minWorkers": spec.min_workers if spec.allows_any_size else None,
        "maxWorkers": spec.max_workers,
        "autoscale": spec.autoscale or None,
        "gpus": spec.gpus or None,
        "gpuResource": pods.gpu_resource,
        "procs": spec.procs,
        "shards": spec.shards if spec.shards > 1 else None,
        "cpu": spec.cpu,
        "memory": spec.memory,
        "env": {name: text for name, text in spec.env.items() if name not in private} or None,
        "workingDir": spec.working_dir or None,
        "outputDir": spec.output_dir,
        "maxRestarts": spec.max_restarts,
        "livenessTimeout": f"{spec.liveness_timeout:.10g}s",
        "stepTimeout": f"{spec.step_timeout:.10g}s",
        "suspend": pods.is_suspended or None,
        "ttlSecondsAfterFinished": pods.ttl,
        "storage": pods.storage,
        "preemptiblePriorityClassName": pods.preemptible_priority,
        "template": template or None,
        "launcherTemplate": launchers or None,
        "launcherResources": pods.launcher_resources or None,
        "bundleSecrets": bundle or None,
    }
    metadata = {"namespace": pods.namespace, "labels": pods.labels, "annotations": pods.annotations}
    return ELASTIC_JOB.make(
        {"name": spec.name} | {key: value for key, value in metadata.items() if value},
        spec={key: value for key, value in fields.items() if value is not None},
    )


def status_of(resource: Object) -> JobStatus:
    """The launcher's last word, corrected by what has become of its pod."""
    name, resource_status = resource["metadata"]["name"], ResourceStatus.of(resource)
    status = resource_status.job or JobStatus(name=name, workers=resource["spec"]["workers"])
    status.created_at = seconds(resource["metadata"]["creationTimestamp"])
    status.namespace, pod = resource["metadata"]["namespace"], resource_status.launcher
    if resource_status.failure:
        status.end(State.FAILED, 1, resource_status.failure, status.created_at)
    elif pod is None:
        status.message = _NO_OPERATOR
    elif status.status.is_active and (pod.state != "running" or resource_status.job is None):
        status.message = ": ".join(filter(None, ("its launcher pod is starting", pod.reason)))
        if "PersistentVolumeClaim" in pod.reason and "storage" not in resource["spec"]:
            status.message += "; if its own volume cannot be made, submit it with --storage 0"
        waiting = Instance(pod.name, "launcher", "PENDING", pod.node, None, pod.reason)
        status.instances = [waiting, *(i for i in status.instances if i.role != "launcher")]
    elif pod.node:
        status.node = pod.node
        status.instances = [
            replace(i, node=pod.node) if i.role == "launcher" else i for i in status.instances
        ]
    return status


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
