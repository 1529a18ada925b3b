"""The namespaces that this user has submitted to, in SHOAL_HOME."""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal.common.job.store import home


class Cluster(NamedTuple):
    """None is the kubeconfig's current one."""

    context: str | None = None
    namespace: str | None = None


def remember(cluster: Cluster) -> None:
    """Until a listing finds no job there."""
    with contextlib.suppress(OSError):
        _note_on(cluster).parent.mkdir(parents=True, exist_ok=True)
        _note_on(cluster).write_bytes(msgspec.json.encode(cluster))


def forget(cluster: Cluster) -> None:
    _note_on(cluster).unlink(missing_ok=True)


def remembered() -> list[Cluster]:
    clusters = []
    for path in sorted(home().glob("clusters/*")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            clusters.append(msgspec.json.decode(path.read_bytes(), type=Cluster))
    return clusters


def _note_on(cluster: Cluster) -> Path:
    return home() / "clusters" / hashlib.sha256(msgspec.json.encode(cluster)).hexdigest()[:16]
