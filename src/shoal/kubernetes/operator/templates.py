"""Adding to a user's pod template, with all that the user wrote left as it is."""

import copy

from shoal.kubernetes.names import Object, dig


def from_template(template: Object, labels: dict[str, str]) -> tuple[Object, Object, Object]:
    """Copies of its metadata and spec, and the first container in the latter."""
    spec = copy.deepcopy(template.get("spec", {}))
    metadata = {
        "labels": dig(template, "metadata", "labels", default={}) | labels,
        "annotations": dig(template, "metadata", "annotations", default={}),
    }
    return metadata, spec, spec.setdefault("containers", [{}])[0]


def use_cluster_dns(spec: Object) -> None:
    """On the host's network, the default policy falls back to the node's own resolver."""
    if spec.get("hostNetwork") and spec.get("dnsPolicy") in (None, "ClusterFirst"):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"


def add_variables(container: Object, variables: dict[str, str]) -> None:
    """Behind the user's own, which win."""
    own = container.get("env") or []
    taken = {entry.get("name") for entry in own}
    # Kubernetes would expand $(NAME), and reads $$ as $.
    container["env"] = own + [
        {"name": name, "value": value.replace("$", "$$")}
        for name, value in variables.items()
        if name not in taken
    ]


def add_volume(spec: Object, name: str, path: str, source: Object) -> None:
    """Unless the user has mounted something there."""
    container = spec["containers"][0]
    mounts = container.get("volumeMounts") or []
    if all(mount.get("mountPath", "").rstrip("/") != path for mount in mounts):
        container["volumeMounts"] = [*mounts, {"name": name, "mountPath": path}]
        spec["volumes"] = [*(spec.get("volumes") or []), {"name": name, **source}]
