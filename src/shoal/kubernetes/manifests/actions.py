"""What a document asks for."""

from dataclasses import dataclass, field

from shoal.client.request.options import Options
from shoal.kubernetes.names import Object


@dataclass(frozen=True)
class Submit:
    options: Options


@dataclass(frozen=True)
class Create:
    """An object for the cluster as it is."""

    body: Object


@dataclass(frozen=True)
class Resize:
    job: str
    change: int
    timeout: float
    leavers: list[str] = field(default_factory=list)


Action = Submit | Create | Resize
