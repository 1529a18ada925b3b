"""Each request stands alone, so it can be sent again on a new connection."""

from msgspec import Struct

from shoal.common.control.messages import Message

OUTPUT = "output"
"""The folder that holds the job's output, wherever that really is."""
PAYLOAD = "payload"
"""A function or model that is too large to travel in Secrets."""
BLOCK = 2 << 20


class List(Message, frozen=True):
    """A folder's entries, or a file's own."""

    path: str


class Read(Message, frozen=True):
    path: str
    offset: int
    size: int


class Write(Message, frozen=True):
    """Blocks gather in a draft, and the file appears whole with the last."""

    path: str
    draft: int
    offset: int
    data: bytes
    is_last: bool


class Remove(Message, frozen=True):
    path: str


class Measure(Message, frozen=True):
    """How many more bytes can be written."""

    path: str = OUTPUT


class Entry(Struct, frozen=True):
    path: str
    size: int
    is_folder: bool


class Answer(Message, frozen=True):
    errno: int = 0
    entries: tuple[Entry, ...] = ()
    data: bytes = b""
    free: int = 0


FileRequest = List | Read | Write | Remove | Measure
