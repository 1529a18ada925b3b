"""The first line of a payload."""

import sys

from msgspec import Struct


class Header(Struct, frozen=True):
    """What can be read before any code is."""

    python: str
    path: list[str]
    """Folders that the sender imports from."""
    sources: dict[str, list[str]]
    """Of the code that was sent, for tracebacks. A notebook's cells have no file."""


def this_python() -> str:
    return f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
