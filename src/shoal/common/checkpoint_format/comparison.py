"""What a checkpoint holds, as digests that can be compared. No tensor is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash
from msgspec import Struct

from shoal.common.checkpoint_format import layout, manifest
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.layout import Entry
from shoal.common.checkpoint_format.manifest import Files
from shoal.common.checkpoint_format.safetensors_file import read_header

_BLOCK = 8 << 20
_MAPPINGS = ("dict", "ordered", "counter", "defaultdict")


class _Outline(Struct):
    values: dict[str, Any] = {}


class _Progress(Struct):
    exact: bool = True


class _Contents(Files, kw_only=True):
    platform: str
    progress: _Progress
    outline: _Outline


@dataclass(frozen=True)
class Fingerprint:
    """Of the tracked objects, by the path of each tensor and value. The rest of a checkpoint may
    hold times and paths, and shows in the weights if it matters."""

    tensors: dict[str, str]
    values: dict[str, str]
    platform: str
    is_exact: bool

    @classmethod
    def of(cls, catalog: Catalog, entry: Entry) -> "Fingerprint":
        """Raises DamageError."""
        catalog.verify(entry)
        contents = manifest.unseal(catalog.read_manifest(entry), _Contents, entry.folder)
        tensors: dict[str, str] = {}
        sources = contents.sources(entry.folder)
        for name in sorted(sources, key=lambda name: (name == layout.STATE_FILE, name)):
            owner = "" if name == layout.STATE_FILE else name.removesuffix("safetensors")
            digests = _digests(catalog, sources[name])
            tensors |= {owner + key: digest for key, digest in digests.items()}
        values = {
            path: text
            for owner, form in contents.outline.values.items()
            for path, text in _leaves(owner, form)
        }
        return cls(_tracked(tensors), _tracked(values), contents.platform, contents.progress.exact)

    def differences(self, other: "Fingerprint") -> list[str]:
        """Their paths, with the tensors first."""
        found = [
            path
            for ours, theirs in ((self.tensors, other.tensors), (self.values, other.values))
            for path in ours | theirs
            if ours.get(path) != theirs.get(path)
        ]
        return list(dict.fromkeys(found))


def _tracked(by_path: dict[str, str]) -> dict[str, str]:
    return {path: text for path, text in by_path.items() if path.partition(".")[0].isidentifier()}


def _digests(catalog: Catalog, paths: list[str]) -> dict[str, str]:
    """A tensor that stands in several files has its rows there, in that order. So its digest does
    not depend on the number of shards."""
    digests: dict[str, xxhash.xxh3_128] = {}
    for path in paths:
        with catalog.reading(path) as file:
            for key, entry in sorted(read_header(file).items(), key=lambda e: e[1]["data_offsets"]):
                kind = f"{entry['dtype']} {entry['shape'][1:]}".encode()
                digest = digests.setdefault(key, xxhash.xxh3_128(kind))
                start, stop = entry["data_offsets"]
                for done in range(start, stop, _BLOCK):
                    digest.update(file.read(min(_BLOCK, stop - done)))
    return {key: digest.hexdigest() for key, digest in digests.items()}


def _leaves(path: str, form: Any) -> Iterator[tuple[str, str]]:
    """Of a value as `training/state/codec.py` encodes it. Neither the order of a mapping nor the
    numbers that stand for tensors say anything about the state."""
    match form:
        case [kind, list(pairs), *_] if kind in _MAPPINGS:
            for key, value in pairs:
                yield from _leaves(f"{path}.{key}", value)
        case [str(), list(items), *_]:
            for index, item in enumerate(items):
                yield from _leaves(f"{path}.{index}", item)
        case ["tensor" | "sparse" | "array" | "scalar", *_]:
            pass
        case _:
            yield path, repr(form)
