"""The safetensors header, and one file made from several, with no tensor loaded."""

import math
import struct
from pathlib import Path
from typing import Any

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


def merge(sources: list[Path], target: Path) -> None:
    found: list[tuple[str, Any, Path, int, int]] = []
    for path in sources:
        with path.open("rb") as file:
            header = msgspec.json.decode(file.read(*HEADER_LENGTH.unpack(file.read(8))))
            header.pop(_METADATA, None)
            for key, entry in header.items():
                start, stop = entry["data_offsets"]
                found.append((key, entry, path, file.tell() + start, stop - start))
    # Wide types first keeps every tensor aligned, for readers that map the file.
    found.sort(key=lambda tensor: -tensor[4] // max(math.prod(tensor[1]["shape"]), 1))
    with target.open("wb") as merged:
        merged.write(
            encode_header({k: (e["dtype"], e["shape"], size) for k, e, _, _, size in found})
        )
        for _, _, path, start, size in found:
            with path.open("rb") as file:
                file.seek(start)
                for done in range(0, size, _BLOCK):
                    merged.write(file.read(min(_BLOCK, size - done)))
