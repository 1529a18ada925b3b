"""The manifests that install the operator. The Helm chart renders the same."""

from shoal.kubernetes import names, schemas
from shoal.kubernetes.names import Kind, Object
from shoal.kubernetes.operator.pod_groups import GangScheduler

NAME = "shoal-operator"
USUAL_NAMESPACE = "shoal-system"

_GRACE = 2
"""It has nothing to save. As a container's first process it does not hear a SIGTERM while Python
starts, and its successor would then wait out the whole grace period."""
_RBAC = names.ROLE.api_version
_WATCH = ["get", "list", "watch"]
_RULES = [
    (names.GROUP, ["elasticjobs"], [*_WATCH, "delete"]),
    (names.GROUP, ["elasticjobs/status", "elasticjobs/scale"], ["patch"]),
    (names.GROUP, ["elasticjobs/finalizers"], ["update"]),
    ("kubeflow.org", ["mpijobs"], _WATCH),
    ("kubeflow.org", ["mpijobs/status"], ["patch"]),
    ("kubeflow.org", ["mpijobs/finalizers"], ["update"]),
    ("", ["pods"], [*_WATCH, "create", "delete"]),
    ("", ["services", "secrets", "serviceaccounts", "persistentvolumeclaims"], ["get", "create"]),
    ("", ["configmaps"], ["get", "create", "patch"]),
    ("", ["events"], ["create"]),
    ("batch", ["jobs"], [*_WATCH, "create", "patch", "delete"]),
    (names.ROLE.group, ["roles", "rolebindings"], ["get", "create"]),
]
_USERS_RULES = [
    (names.GROUP, ["elasticjobs", "elasticjobs/scale"]),
    ("kubeflow.org", ["mpijobs", "mpijobs/scale"]),
]


def definitions(*, with_mpi_job: bool) -> list[Object]:
    return [schemas.elastic_job_definition(), *[schemas.mpi_job_definition()] * with_mpi_job]


def deployment(
    image: str, namespace: str, gang_scheduler: str | None, *, is_cluster_wide: bool
) -> list[Object]:
    arguments = [] if is_cluster_wide else ["--namespace", namespace]
    rights = list(_RULES)
    if gang_scheduler:
        arguments += ["--gang-scheduling", gang_scheduler]
        groups = GangScheduler(gang_scheduler).kind
        rights.append((groups.group, [groups.plural], [*_WATCH, "create", "patch", "delete"]))
    here = {"name": NAME, "namespace": namespace}
    scope, where = ("Cluster", {"name": NAME}) if is_cluster_wide else ("", here)
    rules = [{"apiGroups": [group], "resources": r, "verbs": verbs} for group, r, verbs in rights]
    return [
        names.ACCOUNT.make(here),
        Kind(_RBAC, f"{scope}Role", "").make(where, rules=rules),
        Kind(_RBAC, f"{scope}RoleBinding", "").make(
            where,
            roleRef={"apiGroup": names.ROLE.group, "kind": f"{scope}Role", "name": NAME},
            subjects=[{"kind": names.ACCOUNT.name, **here}],
        ),
        *[_users_role()] * is_cluster_wide,
        Kind("apps/v1", "Deployment", "").make(here, spec=_replica(image, arguments)),
    ]


def _users_role() -> Object:
    """Whoever may edit a namespace may then run jobs in it."""
    verbs = [*_WATCH, "create", "update", "patch", "delete"]
    return Kind(_RBAC, "ClusterRole", "").make(
        {"name": "shoal-user", "labels": {f"{names.ROLE.group}/aggregate-to-edit": "true"}},
        rules=[{"apiGroups": [g], "resources": r, "verbs": verbs} for g, r in _USERS_RULES],
    )


def _replica(image: str, arguments: list[str]) -> Object:
    labels = {"app.kubernetes.io/name": NAME}
    container = {
        "name": "operator",
        "image": image,
        "command": ["shoal", "operator", "run", *arguments],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod = {
        "serviceAccountName": NAME,
        "terminationGracePeriodSeconds": _GRACE,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
    return {
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
