"""The safetensors header, and one file made from several, with no tensor loaded."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

HEADER_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_BLOCK = 8 << 20


def encode_header(tensors: dict[str, tuple[str, list[int], int]]) -> bytes:
    """Of each tensor in the file's order: its type, shape and bytes."""
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    offset = 0
    for key, (dtype, shape, size) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return HEADER_LENGTH.pack(len(text)) + text


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Each tensor's entry by its key. The file is left where their bytes begin."""
    header = msgspec.json.decode(file.read(*HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))))
    return {key: entry for key, entry in header.items() if key != _METADATA}


def merge(sources: list[Path], target: Path) -> None:
    """A tensor that stands in several of the `sources` has its rows there, in that order."""
    described: dict[str, tuple[str, list[int], int]] = {}
    spans: dict[str, list[tuple[Path, int, int]]] = {}
    for path in sources:
        with path.open("rb") as file:
            for key, entry in read_header(file).items():
                (start, stop), shape = entry["data_offsets"], entry["shape"]
                spans.setdefault(key, []).append((path, file.tell() + start, stop - start))
                if key in described:
                    shape[0] += described[key][1][0]
                described[key] = entry["dtype"], shape, sum(size for *_, size in spans[key])
    # Wide types first keeps every tensor aligned, for readers that map the file.
    keys = sorted(described, key=lambda k: -described[k][2] // max(math.prod(described[k][1]), 1))
    with target.open("wb") as merged:
        merged.write(encode_header({key: described[key] for key in keys}))
        for path, start, size in (span for key in keys for span in spans[key]):
            with path.open("rb") as file:
                file.seek(start)
                for done in range(0, size, _BLOCK):
                    merged.write(file.read(min(_BLOCK, size - done)))
