"""Creating, finding and listing a namespace's jobs."""

import re

from shoal.client import directory
from shoal.client.clusters.elastic_job import ElasticJob
from shoal.client.clusters.mpi_job import MpiJob, mpi_status
from shoal.client.directory import Cluster
from shoal.client.handle import Handle
from shoal.errors import UsageError
from shoal.job.spec import JobSpec
from shoal.job.status import JobStatus
from shoal.kubernetes import bundle, elastic_job
from shoal.kubernetes.api import Api, ApiError, ignoring
from shoal.kubernetes.names import ELASTIC_JOB, MPI_JOB, Kind, Object, dig

_INSTALL = "install the operator: shoal operator manifests --image IMAGE | kubectl apply -f -"


def submit(spec: JobSpec, parcel: bytes, *, may_update: bool = False) -> Handle:
    assert spec.pods is not None
    api, parts = Api(spec.pods.context, spec.pods.namespace), bundle.pack(spec.pods.files, parcel)
    body = elastic_job.to_resource(spec, bundle.part_names(spec.name, parts))
    old = api.get(ELASTIC_JOB, spec.name) if may_update else None
    if old:  # It keeps the files that it began with.
        body["spec"] = {key: value for key, value in body["spec"].items() if key != "bundle"}
        body["spec"] |= {"bundle": old["spec"]["bundle"]} if "bundle" in old["spec"] else {}
    resource = _send(api, body, may_update=may_update)
    if not old:
        try:
            for config_map in bundle.config_maps(resource, parts):
                api.create(config_map)
        except BaseException:
            api.delete(resource)
            raise
    return ElasticJob(api, resource)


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
        directory.remember(Cluster(api.context, resource["metadata"]["namespace"]))
    return resource
