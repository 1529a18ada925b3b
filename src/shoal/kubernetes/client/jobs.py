"""Creating, finding and listing a namespace's jobs."""

import base64
import contextlib
import os
import re
import secrets

from shoal.client.handle import Handle
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.errors import UsageError
from shoal.kubernetes import bundle, elastic_job, storage, variables
from shoal.kubernetes.api import Api, ApiError, ignoring
from shoal.kubernetes.client import edits
from shoal.kubernetes.client.elastic_job import ElasticJob
from shoal.kubernetes.client.known_clusters import Cluster, remember
from shoal.kubernetes.client.mpi_job import MpiJob, mpi_status
from shoal.kubernetes.names import (
    ELASTIC_JOB,
    LAST_APPLIED_ANNOTATION,
    MPI_JOB,
    SECRET,
    Kind,
    Object,
    dig,
    owner_reference,
)

_MANIFESTS = "shoal operator manifests --image IMAGE | kubectl apply -f -"
_INSTALL, _UPGRADE = f"install the operator: {_MANIFESTS}", f"upgrade it: {_MANIFESTS}"


def submit(spec: JobSpec, payload: bytes, *, may_update: bool = False) -> Handle:
    assert spec.pods is not None
    api, is_large = Api(spec.pods.context, spec.pods.namespace), len(payload) > bundle.MAX_SIZE
    parts = bundle.pack(spec.pods.files, b"" if is_large else payload)
    # A name of its own, so that no pod reads the values of an earlier job of this name.
    secret = f"{variables.secret_name(spec.name)}-{secrets.token_hex(4)}"
    if may_update and (old := api.get(ELASTIC_JOB, spec.name)):
        return ElasticJob(api, _update(api, old, spec, secret))
    body = elastic_job.to_resource(spec, bundle.part_names(spec.name, parts), secret)
    body["spec"] |= {"uploadsPayload": True} if is_large else {}
    _check_storage(api, body)
    resource = _send(api, body, may_update=may_update)
    job = ElasticJob(api, resource)
    try:
        # An older definition drops the fields that it lacks, and fills in minWorkers.
        sent, stored = body["spec"], resource["spec"]
        if sent.keys() - stored.keys() or "minWorkers" in stored.keys() - sent.keys():
            raise UsageError(f"the cluster's operator is older than this Shoal; {_UPGRADE}")
        _store_variables(api, resource, secret, variables.private(spec.env, is_etjob=spec.is_etjob))
        for name, content in bundle.contents(spec.name, parts).items():
            _store(api, resource, name, content)
        if is_large:
            job.upload(payload)
    except BaseException:
        api.delete(resource)
        raise
    return job


def _update(api: Api, old: Object, spec: JobSpec, secret: str) -> Object:
    """The job keeps the files that it began with."""
    values = variables.private(spec.env, is_etjob=spec.is_etjob)
    in_use = variables.secret_in_use(old)
    data = dig(in_use and api.get(SECRET, in_use), "data", default={})
    stored = {name: os.fsdecode(base64.b64decode(text)) for name, text in data.items()}
    secret = in_use if in_use and stored == values else secret
    body = elastic_job.to_resource(spec, old["spec"].get("bundleSecrets", []), secret)
    body["spec"] |= {"bundle": old["spec"]["bundle"]} if "bundle" in old["spec"] else {}
    had = stored | variables.private(old["spec"].get("env", {}), is_etjob=spec.is_etjob)
    edits.check(old, body, had, values)
    body["spec"] |= _checked()
    if secret != in_use:
        _store_variables(api, old, secret, values)
    resource = _send(api, body, may_update=True)
    # Applying leaves what another tool wrote: the values in plain text.
    if plain := values.keys() & resource["spec"].get("env", {}).keys():
        metadata = {"annotations": {LAST_APPLIED_ANNOTATION: None}}
        changes = {"env": dict.fromkeys(plain)} | _checked()
        return api.patch(resource, {"metadata": metadata, "spec": changes})
    return resource


def _checked() -> Object:
    return {"checkedEdit": secrets.token_hex(4)}


def _store_variables(api: Api, job: Object, secret: str, values: dict[str, str]) -> None:
    if values:
        _store(api, job, secret, {name: os.fsencode(text) for name, text in values.items()})


def _store(api: Api, job: Object, name: str, content: dict[str, bytes]) -> None:
    """In a Secret that goes when the job does."""
    metadata = {"namespace": job["metadata"]["namespace"], "name": name}
    metadata["ownerReferences"] = [owner_reference(job)]
    data = {key: base64.b64encode(value).decode() for key, value in content.items()}
    try:
        api.create(SECRET.make(metadata, data=data, immutable=True))
    except ApiError as error:
        if error.code not in (403, 422):
            raise
        cure = "ask for the right to create Secrets" if error.code == 403 else "change --env"
        raise UsageError(
            f"a job's variables and files go in Secrets, and one was refused ({error}); {cure}"
        ) from error


def _check_storage(api: Api, job: Object) -> None:
    """The launcher has the last word: on a template's own volumes, and for a user who may not
    make claims."""
    entries = dig(storage.launchers_template(job), "spec", "containers", 0, "env", default=[])
    has_a_home = any(entry["name"] == "SHOAL_HOME" for entry in entries)
    if storage.is_needed(job) and "storage" not in job["spec"] and not has_a_home:
        with contextlib.suppress(ApiError):
            if not api.create(storage.claim(job), dry_run="All")["spec"].get("storageClassName"):
                raise UsageError(storage.NO_DEFAULT_CLASS)


def has_resource(name: str, cluster: Cluster) -> bool:
    """Whether some node offers it. A user who may not list nodes is taken at their word."""
    with ignoring(403):
        nodes = Api(*cluster).list(Kind("v1", "Node", "nodes"), None)["items"]
        return any(dig(node, "status", "allocatable", name, default="0") != "0" for node in nodes)
    return True


def apply(body: Object, cluster: Cluster) -> str:
    """Returns the object's name."""
    return str(_send(Api(*cluster), body, may_update=True)["metadata"]["name"])


def find(name: str, cluster: Cluster) -> Handle | None:
    if not all(re.fullmatch(r"[a-z0-9][a-z0-9.-]*", x) for x in (name, cluster.namespace or name)):
        return None
    api = Api(*cluster)
    if resource := api.get(ELASTIC_JOB, name):
        return ElasticJob(api, resource)
    with ignoring(403):
        if resource := api.get(MPI_JOB, name):
            return MpiJob(api, resource)
    return None


def statuses(cluster: Cluster, *, in_all_namespaces: bool) -> list[JobStatus]:
    api, found = Api(*cluster), list[JobStatus]()
    namespace = None if in_all_namespaces else api.namespace
    with ignoring(404):
        found += map(elastic_job.status_of, api.list(ELASTIC_JOB, namespace)["items"])
    with ignoring(403, 404):
        found += map(mpi_status, api.list(MPI_JOB, namespace)["items"])
    return found


def _send(api: Api, body: Object, *, may_update: bool) -> Object:
    name, is_a_job = body["metadata"].get("name"), body["kind"] in (ELASTIC_JOB.name, MPI_JOB.name)
    try:
        resource = api.apply(body) if may_update and name else api.create(body)
    except ApiError as error:
        if error.code == 409 and is_a_job:
            cure = f"choose another name, or `shoal delete {name} -n {api.namespace}`"
            raise UsageError(f"a job named {name!r} exists already; {cure}") from error
        if error.code == 404 and is_a_job and not api.resources(body["apiVersion"]):
            raise UsageError(f"the cluster knows no {body['kind']}; {_INSTALL}") from error
        if error.code in (400, 404, 422):
            raise UsageError(str(error)) from error
        raise
    if is_a_job:
        remember(Cluster(api.context, resource["metadata"]["namespace"]))
    return resource
