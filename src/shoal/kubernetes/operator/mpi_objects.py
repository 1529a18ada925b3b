"""The objects that an MPIJob is made of, under the names that Kubeflow's operator gives them."""

import hashlib
import json

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shoal.kubernetes import names
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.operator.templates import (
    add_variables,
    add_volume,
    from_template,
    use_cluster_dns,
)

_HOSTFILE = "/etc/mpi/hostfile"
_ROOTS_KEYS = "/root/.ssh"
# Pods' host keys are new, or the same in every copy of an image, so there is nothing to check.
_SSH_OPTIONS = (
    "-o ConnectionAttempts=10 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null "
    "-o LogLevel=ERROR"
)
# With these, workers call back to the launcher's address. Its name reaches DNS only after it has
# started, and a worker that asks too early leaves mpirun waiting for ever.
_INTERFACE_VARIABLES = {"Intel": "I_MPI_HYDRA_IFACE", "MPICH": "HYDRA_IFACE"}


def worker_count(job: Object) -> int:
    return int(dig(job, "spec", "mpiReplicaSpecs", "Worker", "replicas", default=0))


def worker_name(job: Object, index: int) -> str:
    return f"{job['metadata']['name']}-worker-{index}"


def labels(job: Object, role: str) -> dict[str, str]:
    return {names.MPI_JOB_LABEL: job["metadata"]["name"], names.MPI_ROLE_LABEL: role}


def service(job: Object) -> Object:
    name = job["metadata"]["name"]
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True}
    return names.SERVICE.make({"name": name}, spec=spec | {"selector": {names.MPI_JOB_LABEL: name}})


def ssh_secret(job: Object) -> Object:
    key, encoding = ec.generate_private_key(ec.SECP521R1()), serialization.Encoding
    private = key.private_bytes(
        encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return names.SECRET.make(
        {"name": f"{job['metadata']['name']}-ssh"},
        type="kubernetes.io/ssh-auth",
        stringData={"ssh-privatekey": private.decode(), "ssh-publickey": f"{public.decode()}\n"},
    )


def host_files(job: Object, running: list[str]) -> Object:
    name, spec, slots = job["metadata"]["name"], job["spec"], _slots(job)
    first = [f"{name}-launcher"] * spec.get("runLauncherAsWorker", False)
    domain = f"{name}.{job['metadata']['namespace']}.svc"
    count = f" slots={slots}" if _implementation(job) == "OpenMPI" else f":{slots}"
    found = f":{slots}" if dig(job, "metadata", "annotations", names.SLOTS_ANNOTATION) else ""
    wanted = [worker_name(job, index) for index in range(worker_count(job))]
    data = {
        "hostfile": "".join(f"{pod}.{domain}{count}\n" for pod in first + wanted),
        "discover_hosts.sh": "#!/bin/sh\n"
        + "".join(f"echo {pod}.{domain}{found}\n" for pod in first + sorted(running)),
    }
    return names.CONFIG_MAP.make({"name": f"{name}-config"}, data=data)


def worker_pod(job: Object, index: int) -> Object:
    metadata, spec, container = _pod(job, "Worker", worker_name(job, index), "Never")
    shift = job["spec"].get("runLauncherAsWorker", False)
    metadata["labels"][names.MPI_INDEX_LABEL] = str(index + shift)
    if not (container.get("command") or container.get("args")):
        container["command"] = ["/usr/sbin/sshd", "-De"]
    return names.POD.make({"name": worker_name(job, index), **metadata}, spec=spec)


def launcher_job(job: Object) -> Object:
    """The time to live is not passed on: the Job could go before its outcome has been seen."""
    name, policy = job["metadata"]["name"], job["spec"].get("runPolicy", {})
    metadata, spec, container = _pod(job, "Launcher", f"{name}-launcher", "OnFailure")
    metadata["labels"][names.OWNER_LABEL] = job["metadata"]["uid"]
    add_variables(container, _mpi_variables(job))
    if (variable := _INTERFACE_VARIABLES.get(_implementation(job))) and not spec.get("hostNetwork"):
        add_variables(container, {variable: "eth0"})
    if not job["spec"].get("runLauncherAsWorker"):
        add_variables(container, {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""})
    files = {"name": f"{name}-config", "defaultMode": 0o555}
    add_volume(spec, "mpi-job-config", "/etc/mpi", {"configMap": files})
    limits = ("backoffLimit", "activeDeadlineSeconds", "suspend")
    return names.BATCH_JOB.make(
        {
            "name": f"{name}-launcher",
            "labels": labels(job, "launcher"),
            "annotations": {names.TEMPLATE_ANNOTATION: _launchers_digest(job)},
        },
        spec={key: policy[key] for key in limits if key in policy}
        # A second mpirun must not start while the first is still ending.
        | {"podReplacementPolicy": "Failed", "template": {"metadata": metadata, "spec": spec}},
    )


def gang(job: Object) -> list[Object]:
    """A launcher that is made once the workers are ready cannot be what they wait for."""
    workers = [worker_pod(job, 0)] * worker_count(job) if worker_count(job) else []
    comes_later = workers and job["spec"].get("launcherCreationPolicy") == "WaitForWorkersReady"
    return workers if comes_later else [launcher_job(job)["spec"]["template"], *workers]


def is_outdated(launcher: Object, job: Object) -> bool:
    """Kueue writes node selectors, tolerations and labels into the templates as it admits a job."""
    made_from = dig(launcher, "metadata", "annotations", names.TEMPLATE_ANNOTATION)
    return bool(made_from != _launchers_digest(job))


def _launchers_digest(job: Object) -> str:
    template = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]


def _pod(job: Object, role: str, host: str, restarts: str) -> tuple[Object, Object, Object]:
    name, replicas = job["metadata"]["name"], job["spec"]["mpiReplicaSpecs"][role]
    metadata, spec, container = from_template(replicas["template"], labels(job, role.lower()))
    metadata["labels"][names.MPI_OPERATOR_LABEL] = "mpi-operator"  # Kueue selects pods by it.
    spec |= {"hostname": host, "subdomain": name}
    spec["restartPolicy"] = replicas.get("restartPolicy", restarts)
    use_cluster_dns(spec)
    # Intel MPI and MPICH call each other by the short name.
    domain = f"{name}.{job['metadata']['namespace']}.svc.cluster.local"
    spec.setdefault("dnsConfig", {}).setdefault("searches", []).append(domain)
    add_variables(container, {"K_MPI_JOB_ROLE": role.lower()})
    path = job["spec"].get("sshAuthMountPath", _ROOTS_KEYS)
    files = {"id_rsa": "private", "id_rsa.pub": "public", "authorized_keys": "public"}
    keys: Object = {
        "secretName": f"{name}-ssh",
        "items": [{"key": f"ssh-{kind}key", "path": file} for file, kind in files.items()],
    }
    if path == _ROOTS_KEYS:  # The files are root's, so another user needs them readable.
        keys["defaultMode"] = 0o600
    add_volume(spec, "ssh-auth", path, {"secret": keys})
    return metadata, spec, container


def _mpi_variables(job: Object) -> dict[str, str]:
    return {
        "OpenMPI": {
            "OMPI_MCA_orte_default_hostfile": _HOSTFILE,
            "OMPI_MCA_orte_set_default_slots": str(_slots(job)),
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_plm_rsh_args": _SSH_OPTIONS,
        },
        "Intel": {
            "I_MPI_HYDRA_HOST_FILE": _HOSTFILE,
            "I_MPI_PERHOST": str(_slots(job)),
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": _SSH_OPTIONS,
        },
        "MPICH": {"HYDRA_HOST_FILE": _HOSTFILE, "HYDRA_LAUNCHER_EXTRA_ARGS": _SSH_OPTIONS},
    }[_implementation(job)]


def _implementation(job: Object) -> str:
    return str(job["spec"].get("mpiImplementation", "OpenMPI"))


def _slots(job: Object) -> int:
    return int(job["spec"].get("slotsPerWorker", 1))
