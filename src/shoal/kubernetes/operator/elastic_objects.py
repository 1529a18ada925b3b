"""The objects that an ElasticJob is made of."""

import secrets

from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job.spec import POD_ADDRESS_VARIABLE, POD_PORT
from shoal.common.job.term import WorkerRecord
from shoal.kubernetes import names, storage
from shoal.kubernetes.elastic_job import DEFAULT_GPU
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.operator.templates import (
    add_variables,
    add_volume,
    from_template,
    use_cluster_dns,
)

_WORKERS_GRACE = 120
"""To end a step, and for the last worker to write a checkpoint."""
_LAUNCHERS_GRACE = 15
_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
_LAUNCHERS_TOLERATION = 10
"""Seconds on a node that has gone silent. The default is 300, in which no worker could regroup."""
_LAUNCHERS_NEEDS = {"cpu": "100m", "memory": "256Mi"}
_LAUNCHERS_LIMITS = {"cpu": "1", "memory": "1Gi"}
_FILES_GROUP = 65532
_OWN_VOLUMES = ("shoal-scratch", "shoal-bundle", "shoal-storage")
_OF_A_WORKER = ("ports", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle")


def labels(job: Object, role: str) -> dict[str, str]:
    return {names.JOB_LABEL: job["metadata"]["name"], names.ROLE_LABEL: role}


def fixtures(job: Object, pull_secrets: list[Object]) -> list[Object]:
    """The launcher may read its own job, and write that job's status and size: nothing else."""
    name, plural = job["metadata"]["name"], names.ELASTIC_JOB.plural
    metadata = {"name": names.fixture_name(name)}
    own = {"apiGroups": [names.GROUP], "resourceNames": [name]}
    ports = {"control": POD_PORT, "files": names.FILESERVER_PORT}
    return [
        names.SECRET.make(metadata, stringData={names.TOKEN_KEY: secrets.token_hex(32)}),
        names.SERVICE.make(
            metadata,
            spec={
                "selector": labels(job, "launcher"),
                "publishNotReadyAddresses": True,
                "ports": [{"name": f"tcp-{use}", "port": port} for use, port in ports.items()],
            },
        ),
        names.ACCOUNT.make(metadata, imagePullSecrets=pull_secrets),
        names.ROLE.make(
            metadata,
            rules=[
                own | {"resources": [plural], "verbs": ["get", "list", "watch"]},
                own | {"resources": [f"{plural}/status", f"{plural}/scale"], "verbs": ["patch"]},
            ],
        ),
        names.BINDING.make(
            metadata,
            roleRef={"apiGroup": names.ROLE.group, "kind": names.ROLE.name, **metadata},
            subjects=[{"kind": names.ACCOUNT.name, "name": _launchers_account(job)}],
        ),
    ]


def worker_pod(job: Object, worker: WorkerRecord) -> Object:
    name, wanted = job["metadata"]["name"], job["spec"]
    pod = _pod(job, wanted.get("template", {}), "worker", f"{name}-worker-{worker.index}")
    pod["metadata"]["labels"][names.ATTEMPT_LABEL] = str(worker.attempt)
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    launcher = names.launcher_host(name, job["metadata"]["namespace"])
    container["command"] += [launcher, str(worker.index), str(worker.attempt)]
    sizes = {
        "cpu": wanted.get("cpu"),
        "memory": wanted.get("memory"),
        wanted.get("gpuResource", DEFAULT_GPU): wanted.get("gpus"),
    }
    _ask_for(container, sizes)
    spec["restartPolicy"] = "Never"
    spec.setdefault("terminationGracePeriodSeconds", _WORKERS_GRACE)
    if worker.is_preemptible and (lower := wanted.get("preemptiblePriorityClassName")):
        spec["priorityClassName"] = lower
    if not spec.get("hostIPC"):
        add_volume(spec, "shoal-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    add_variables(container, {"SHOAL_HOME": f"{names.SCRATCH_PATH}/home"})
    return pod


def launcher_pod(job: Object, *, has_claim: bool) -> Object:
    name, template = job["metadata"]["name"], storage.launchers_template(job)
    pod = _pod(job, template, "launcher", f"{name}-launcher")
    if "launcherTemplate" not in job["spec"]:
        _make_small(pod["spec"], job["spec"])
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    container["command"].append(name)
    _ask_for(container, job["spec"].get("launcherResources", {}))
    spec |= {
        "restartPolicy": "Always",
        "terminationGracePeriodSeconds": _LAUNCHERS_GRACE,
        "serviceAccountName": _launchers_account(job),
        "automountServiceAccountToken": True,
    }
    _leave_a_lost_node_soon(spec)
    _mount_the_output(pod, job["spec"])
    if has_claim:
        source = {"persistentVolumeClaim": {"claimName": names.fixture_name(name)}}
        add_volume(spec, "shoal-storage", names.STORAGE_PATH, source)
        # It would change the group of the files on the user's volumes too.
        if all(volume["name"] in _OWN_VOLUMES for volume in spec["volumes"]):
            spec.setdefault("securityContext", {}).setdefault("fsGroup", _FILES_GROUP)
    home = f"{names.STORAGE_PATH if has_claim else names.SCRATCH_PATH}/home"
    add_variables(container, {"SHOAL_HOME": home, "NVIDIA_VISIBLE_DEVICES": "void"})
    container["env"].append(_from_the_pod(names.POD_VARIABLE, "metadata.uid"))
    return pod


def _from_the_pod(variable: str, field: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}}


def _ask_for(container: Object, amounts: Object) -> None:
    for bound in ("requests", "limits") if any(amounts.values()) else ():
        resources = container.setdefault("resources", {})
        resources[bound] = resources.get(bound, {}) | {k: v for k, v in amounts.items() if v}


def _leave_a_lost_node_soon(spec: Object) -> None:
    """The first toleration that fits a taint counts, and one for all taints would last for ever."""
    own = spec.get("tolerations") or []
    limit = {
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": _LAUNCHERS_TOLERATION,
    }
    named = {
        toleration.get("key") for toleration in own if toleration.get("effect") != "NoSchedule"
    }
    spec["tolerations"] = [{"key": key} | limit for key in _NODE_TAINTS if key not in named] + own


def _mount_the_output(pod: Object, wanted: Object) -> None:
    """The launcher writes the metrics there, and serves downloads from there."""
    folder = wanted.get("outputDir", "").removeprefix("file://")
    workers = storage.mount_of(wanted.get("template", {}), folder)
    own = storage.mount_of(pod, folder)
    if workers and not (own and own.mount["mountPath"] == workers.mount["mountPath"]):
        for part, key, entry in (
            (pod["spec"], "volumes", workers.volume),
            (pod["spec"]["containers"][0], "volumeMounts", workers.mount),
        ):
            part[key].append(entry | {"name": "shoal-output"})


def _launchers_account(job: Object) -> str:
    """The user's own, if there is one: it may be what opens an object store."""
    own = names.fixture_name(job["metadata"]["name"])
    return str(dig(storage.launchers_template(job), "spec", "serviceAccountName", default=own))


def _pod(job: Object, template: Object, role: str, name: str) -> Object:
    wanted = job["spec"]
    metadata, spec, container = from_template(template, labels(job, role))
    container.setdefault("name", role)
    for key in ("labels", "annotations"):
        inherited = job["metadata"].get(key, {}).items()
        metadata[key] = {k: v for k, v in inherited if "kubectl." not in k} | metadata[key]
    container["image"] = wanted.get("image") or container.get("image")
    container |= {"command": ["shoal", "pod", role], "args": []}
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    add_variables(container, {"PYTHONUNBUFFERED": "1", **wanted.get("env", {})})
    token = {"name": names.fixture_name(job["metadata"]["name"]), "key": names.TOKEN_KEY}
    container["env"].append({"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": token}})
    container["env"].append(_from_the_pod(POD_ADDRESS_VARIABLE, "status.podIP"))
    add_volume(spec, "shoal-scratch", names.SCRATCH_PATH, {"emptyDir": {}})
    sources = [{"secret": {"name": part}} for part in wanted.get("bundleSecrets", ())]
    sources += [{"configMap": {"name": part}} for part in wanted.get("bundle", ())]
    if sources:
        add_volume(spec, "shoal-bundle", names.BUNDLE_PATH, {"projected": {"sources": sources}})
    spec.setdefault("enableServiceLinks", False)  # Each job's Service would add SHOAL_* variables.
    use_cluster_dns(spec)
    return names.POD.make({"name": name, **metadata}, spec=spec)


def _make_small(spec: Object, wanted: Object) -> None:
    """From a worker's pod to one that needs no accelerator, and no node to itself."""
    container = spec["containers"][0]
    # Where a quota counts limits, a pod without them is refused.
    limited = {*dig(container, "resources", "limits", default=()), *wanted}
    limits = {name: amount for name, amount in _LAUNCHERS_LIMITS.items() if name in limited}
    container["resources"] = {"requests": _LAUNCHERS_NEEDS, "limits": limits}
    spec["containers"] = [{k: v for k, v in container.items() if k not in _OF_A_WORKER}]
    for key in ("resourceClaims", "topologySpreadConstraints", "hostNetwork"):
        spec.pop(key, None)
    spec.get("affinity", {}).pop("podAntiAffinity", None)
    kept = [
        v
        for v in spec["volumes"]
        if not dig(v, "emptyDir", "medium", default="").startswith("HugePages")
    ]
    mounts = spec["containers"][0]["volumeMounts"]
    mounts[:] = [mount for mount in mounts if any(mount["name"] == v["name"] for v in kept)]
    spec["volumes"] = kept
