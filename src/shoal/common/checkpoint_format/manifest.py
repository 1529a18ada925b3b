"""The envelope of a checkpoint's manifest: a format version, and contents with their checksum."""

import hashlib
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Struct

from shoal.common.checkpoint_format.layout import MANIFEST
from shoal.errors import ShoalError

FORMAT = 1

T = TypeVar("T")


class DamageError(Exception):
    pass


class _Envelope(Struct):
    format: int
    checksum: str = ""
    contents: msgspec.Raw = msgspec.Raw()


class _Files(Struct):
    checksums: dict[str, str]


def seal(contents: Struct) -> bytes:
    text = msgspec.json.encode(contents)
    return msgspec.json.encode(
        _Envelope(FORMAT, xxhash.xxh3_128_hexdigest(text), msgspec.Raw(text))
    )


def unseal(text: bytes, kind: type[T], checkpoint: str) -> T:
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.format > FORMAT:
            raise ShoalError(
                f"checkpoint {checkpoint} has format {envelope.format}, and this Shoal reads up "
                f"to {FORMAT}; upgrade Shoal"
            )
        # Compacted first, so that a manifest that was only reformatted still counts as whole.
        compact = msgspec.json.format(envelope.contents, indent=-1)
        if xxhash.xxh3_128_hexdigest(compact) != envelope.checksum:
            raise DamageError(f"{MANIFEST} does not match its checksum")
        return msgspec.json.decode(compact, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamageError(f"{MANIFEST} is truncated or altered ({error})") from error


def verify(folder: Path) -> None:
    """Check a local checkpoint without loading it."""
    try:
        files = unseal((folder / MANIFEST).read_bytes(), _Files, folder.name)
        for name, expected in files.checksums.items():
            with (folder / name).open("rb") as file:
                checksum = hashlib.file_digest(file, xxhash.xxh3_128)
            if checksum.hexdigest() != expected:
                raise DamageError(f"{name} does not match its checksum")
    except FileNotFoundError as error:
        raise DamageError(f"a file is missing ({error})") from error
