"""The envelope of a checkpoint's manifest: a format version, and contents with their checksum."""

from pathlib import PurePath
from typing import TypeVar

import msgspec
import xxhash
from msgspec import Struct

from shoal.common.checkpoint_format.layout import MANIFEST, frozen_file, part_of
from shoal.errors import ShoalError

FORMAT = 2

T = TypeVar("T")


class DamageError(Exception):
    pass


class _Envelope(Struct):
    format: int
    checksum: str = ""
    contents: msgspec.Raw = msgspec.Raw()


class FrozenFile(Struct):
    checksum: str
    keys: list[str]


class Files(Struct):
    checksums: dict[str, str]
    frozen: dict[str, FrozenFile] = {}
    """What is left out of a module's file, by that file's name. Format 1 has none."""
    shards: int = 1

    def whole_files(self) -> dict[str, list[str]]:
        """By the name of each file that one process would have written, its parts in order."""
        if self.shards == 1:
            return {name: [name] for name in self.checksums}
        names = {f"{name.partition('.')[0]}.safetensors" for name in self.checksums}
        return {name: [part_of(name, k) for k in (None, *range(self.shards))] for name in names}

    def sources(self, folder: str) -> dict[str, list[str]]:
        """The same as paths, with each part followed by the file of its frozen weights."""
        sources: dict[str, list[str]] = {}
        for name, parts in self.whole_files().items():
            paths = sources[name] = []
            for part in parts:
                paths.append(f"{folder}/{PurePath(part).name}")
                if frozen := self.frozen.get(part):
                    paths.append(frozen_file(frozen.checksum))
        return sources

    def by_path(self, folder: str) -> dict[str, str]:
        """All checksums, by paths that are relative to the folder of all checkpoints."""
        own = {f"{folder}/{name}": checksum for name, checksum in self.checksums.items()}
        return own | {frozen_file(file.checksum): file.checksum for file in self.frozen.values()}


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
