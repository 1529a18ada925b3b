"""What ranks and their hub say to each other."""

from enum import Enum

from msgspec import Struct

SIZE_LIMIT = 1 << 34
GRADIENT_PREFIX = "gradient"
"""Of the names that Shoal makes for gradients. Two optimizers' may be alike."""


class Kind(Enum):
    ALLREDUCE = "allreduce"
    ALLGATHER = "allgather"
    BROADCAST = "broadcast"
    ALLTOALL = "alltoall"
    REDUCESCATTER = "reducescatter"
    SHARE = "exchange of objects"
    BARRIER = "barrier"
    JOIN = "join"


class Op(Enum):
    AVERAGE = "Average"
    SUM = "Sum"
    ADASUM = "Adasum"
    MIN = "Min"
    MAX = "Max"
    PRODUCT = "Product"


class Part(Struct, frozen=True, array_like=True):
    """One of a request's tensors."""

    label: str
    dtype: str
    shape: tuple[int, ...]
    on_gpu: bool = False


class Request(Struct, frozen=True, tag=True, omit_defaults=True):
    """Requests of one name, and those with none, are matched in the order of their issue."""

    kind: Kind
    name: str = ""
    ranks: tuple[int, ...] = ()
    """Those that take part, in ascending order. Empty for all."""
    parts: tuple[Part, ...] = ()
    op: Op = Op.SUM
    root: int = 0
    splits: tuple[int, ...] = ()
    payload: bytes = b""
    """It travels through the hub, whose connections are authenticated; those of gloo are not."""
    serial: int = 0

    @property
    def must_be_unique(self) -> bool:
        """Among those under way: ranks may issue named tensors in any order."""
        return bool(self.name and self.parts) and not self.name.startswith(GRADIENT_PREFIX)

    def describe(self) -> str:
        if self.name or not self.parts:
            return f"{self.kind.value} {self.name!r}" if self.name else self.kind.value
        return f"{self.kind.value} of an unnamed tensor of shape {list(self.parts[0].shape)}"


class Blocked(Struct, frozen=True, tag=True):
    """This rank will issue nothing more until that request is done."""

    serial: int


class Goodbye(Struct, frozen=True, tag=True):
    lingers: bool
    """Others may have collectives left that do without this rank."""


class Order(Struct, frozen=True, tag=True):
    serial: int | None
    """Of the receiver's own request. None if it has joined, and is to add zeros."""
    requests: tuple[Request, ...]
    """Everyone's, by rank; or only the first, where they are all alike."""
    last_to_join: int = -1


class Refusal(Struct, frozen=True, tag=True):
    serial: int
    reason: str
    is_loss: bool = False
    """A rank is gone, as opposed to a mistake in the program."""


class Closing(Struct, frozen=True, tag=True):
    """No order will follow."""

    reason: str
    is_orderly: bool = False
    """Those given so far can still be carried out."""
    is_to_blame: bool = False
    """The receiver is the one that the others gave up waiting for."""


ToHub = Request | Blocked | Goodbye
FromHub = Order | Refusal | Closing
