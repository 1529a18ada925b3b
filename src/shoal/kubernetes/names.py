"""The kinds, names, labels and paths of a job on Kubernetes."""

from typing import Any, NamedTuple

Object = dict[str, Any]
"""As the API server has it. Users' pod templates pass through whole, so no typed model is used."""

GROUP = "shoal.dev"
JOB_LABEL = f"{GROUP}/job"
OWNER_LABEL = f"{GROUP}/owner"
"""The job's uid, on all that the operator makes."""
ROLE_LABEL = f"{GROUP}/role"
ATTEMPT_LABEL = f"{GROUP}/attempt"
SLOTS_ANNOTATION = f"{GROUP}/discovery-with-slots"
"""On a converted MPIJob, whose version printed HOST:SLOTS."""
TEMPLATE_ANNOTATION = f"{GROUP}/template-digest"
"""On an MPIJob's launcher Job, of the template that it was made from."""
LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"
"""kubectl's copy of the whole file, with the values of its variables."""
MPI_JOB_LABEL = "training.kubeflow.org/job-name"
MPI_ROLE_LABEL = "training.kubeflow.org/job-role"
MPI_OPERATOR_LABEL = "training.kubeflow.org/operator-name"
MPI_INDEX_LABEL = "training.kubeflow.org/replica-index"

FILESERVER_PORT = 7463
TOKEN_KEY = "token"
STORAGE_PATH = "/shoal/storage"
SCRATCH_PATH = "/shoal/scratch"
BUNDLE_PATH = "/shoal/bundle"
POD_VARIABLE = "SHOAL_POD"


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def make(self, metadata: Object, **fields: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


ELASTIC_JOB = Kind(f"{GROUP}/v1", "ElasticJob", "elasticjobs")
MPI_JOB = Kind("kubeflow.org/v2beta1", "MPIJob", "mpijobs")
POD = Kind("v1", "Pod", "pods")
SERVICE = Kind("v1", "Service", "services")
SECRET = Kind("v1", "Secret", "secrets")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
EVENT = Kind("v1", "Event", "events")
ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
BATCH_JOB = Kind("batch/v1", "Job", "jobs")
ROLE = Kind("rbac.authorization.k8s.io/v1", "Role", "roles")
BINDING = Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings")
VOLCANO_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
COSCHEDULING_GROUP = Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups")

KINDS = {
    (kind.api_version, kind.name): kind
    for kind in (
        *(ELASTIC_JOB, MPI_JOB, POD, SERVICE, SECRET, CONFIG_MAP, CLAIM),
        *(EVENT, ACCOUNT, BATCH_JOB, ROLE, BINDING, VOLCANO_GROUP, COSCHEDULING_GROUP),
    )
}


def fixture_name(job: str) -> str:
    """Of a job's Service, Secret, claim and account. A Service's must begin with a letter."""
    return f"shoal-{job}"


def launcher_host(job: str, namespace: str) -> str:
    return f"{fixture_name(job)}.{namespace}.svc"


def owner_reference(owner: Object) -> Object:
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }


def owner_of(child: Object) -> Object:
    """Its controller's reference, or an empty one."""
    references = child["metadata"].get("ownerReferences", [])
    return next((reference for reference in references if reference.get("controller")), {})


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def dig(value: Any, *path: str | int, default: Any = None) -> Any:
    for key in path:
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError):
            return default
    return default if value is None else value
