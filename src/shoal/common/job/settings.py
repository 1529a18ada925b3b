"""A user's defaults, in SHOAL_HOME/config.yaml."""

from msgspec import Struct

from shoal.common.documents.schema import TEXT, choice, number, record
from shoal.common.job.store import home
from shoal.errors import UsageError

PLACES = ("local", "ssh", "slurm", "kubernetes")
_SCHEMA = record(
    on=choice(*PLACES), context=TEXT, namespace=TEXT, image=TEXT, slots=number(1, 1024)
)


class Settings(Struct, frozen=True):
    on: str | None = None
    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    slots: int | None = None
    """Of this machine's pool, for jobs on the CPU."""


def read_settings() -> Settings:
    path = home() / "config.yaml"
    if not path.exists():
        return Settings()
    from shoal.common.documents.document import Document  # Importing YAML would slow every command.
    from shoal.common.documents.reading import read_nodes

    nodes = read_nodes(str(path))
    if len(nodes) > 1:
        raise UsageError(f"{path} holds several documents; remove the lines with ---")
    return Settings(**Document(str(path), nodes[0]).read(_SCHEMA)) if nodes else Settings()
