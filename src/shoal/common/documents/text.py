"""The text of a file that a user has saved."""

import json
import sys
from pathlib import Path

from shoal.errors import UsageError

MAX_SIZE = 1 << 20


def read_text(path: str, limit: int = MAX_SIZE, errors: str = "strict") -> str:
    """The path "-" is standard input."""
    try:
        with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as file:
            return decode(file.read(limit + 1), path, limit, errors)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def decode(data: bytes, source: str, limit: int = MAX_SIZE, errors: str = "strict") -> str:
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise UsageError(f"{source} is over the limit of {size}")
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8; save it as that") from error
    # Files that were joined have a byte-order mark in the middle too.
    return text.replace("\ufeff", "").rstrip("\x1a")
