"""The launcher's volume, and which of a pod's paths outlast it."""

import posixpath
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from shoal.kubernetes import names
from shoal.kubernetes.names import Object, dig

DEFAULT_SIZE = "10Gi"
OTHER_PLACES = (
    "give an --output-dir on a --data volume or in an object store, or accept the loss with "
    "--storage 0"
)
NO_DEFAULT_CLASS = (
    "the cluster has no default storage class, so the job's output would go with its launcher "
    f"pod; give --storage SIZE to claim a volume that has no class, {OTHER_PLACES}"
)

_GO_WITH_THE_POD = (
    *("emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"),
    *("image", "gitRepo"),
)


class Mount(NamedTuple):
    mount: Object
    volume: Object

    @property
    def outlasts_the_pod(self) -> bool:
        sources = self.volume.keys() - {"name"}  # With none, Kubernetes makes it an emptyDir.
        return bool(sources) and sources.isdisjoint(_GO_WITH_THE_POD)

    @property
    def is_read_only(self) -> bool:
        return any(dig(part, "readOnly") for part in (self.mount, *self.volume.values()))


def mount_of(template: Object, path: str) -> Mount | None:
    """The innermost that holds `path` in the first container."""
    place = PurePosixPath(posixpath.normpath(path))
    mounts = dig(template, "spec", "containers", 0, "volumeMounts", default=[])
    around = [mount for mount in mounts if place.is_relative_to(mount["mountPath"])]
    if not around:
        return None
    mount = max(around, key=lambda mount: len(PurePosixPath(mount["mountPath"]).parts))
    volumes = dig(template, "spec", "volumes", default=[])
    return Mount(mount, next((v for v in volumes if v["name"] == mount["name"]), {}))


def launchers_template(job: Object) -> Object:
    template: Object = job["spec"].get("launcherTemplate") or job["spec"].get("template", {})
    return template


def size(job: Object) -> str:
    return str(job["spec"].get("storage", DEFAULT_SIZE))


def is_declined(job: Object) -> bool:
    return bool(re.fullmatch(r"0+(\.0+)?[A-Za-z]*", size(job)))


def is_needed(job: Object) -> bool:
    """Whether the launcher holds the job's output, and the user has not agreed to lose it."""
    return "outputDir" not in job["spec"] and not is_declined(job)


def claim(job: Object) -> Object:
    return names.CLAIM.make(
        {"name": names.fixture_name(job["metadata"]["name"])},
        spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size(job)}}},
    )
