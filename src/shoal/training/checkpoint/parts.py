"""Which tensors, and which of their rows, lie in which of a checkpoint's files.

A checkpoint that any number of shards has written is read by any other number.
"""

import math
import zlib
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from shoal.common.checkpoint_format import layout
from shoal.distributed.shard_group import ShardGroup
from shoal.training.state.shards import rows_of
from shoal.training.state.snapshot import Outline, Snapshot


class Part(NamedTuple):
    """What a reader wants of one file."""

    tensors: dict[str, Tensor]
    margins: dict[str, tuple[int, int]]
    """The bytes of a tensor there that lie before and after the wanted rows."""


def to_write(snapshot: Snapshot, shards: ShardGroup) -> dict[str, dict[str, Tensor]]:
    files: dict[str, dict[str, Tensor]] = {}
    for file, numbers in _by_file(snapshot.outline).items():
        whole, sharded = _divide(snapshot, numbers)
        if shards.size == 1:
            files[file] = {key: snapshot.tensors[number] for key, number in numbers.items()}
            continue
        files[layout.part_of(file, shards.rank)] = sharded
        if shards.rank == 0:
            files[layout.part_of(file, None)] = whole
    return files


def digest(snapshot: Snapshot) -> str:
    """The first process's outline will describe the others' rows, so theirs must come alike."""
    outline = snapshot.outline
    names = [(e.owner, e.key) for e in outline.entries if outline.specs[e.tensor].rows is not None]
    return f"{len(names)} shards with the checksum {zlib.crc32(repr(names).encode()):08x}"


def make_room(outline: Outline, shards: ShardGroup) -> Snapshot:
    """For this process's rows of what another has described."""
    specs = list(outline.specs)
    for number, spec in enumerate(specs):
        if spec.rows is not None:
            own = rows_of(spec.rows, shards.rank, shards.size)
            specs[number] = replace(spec, shape=(own.stop - own.start, *spec.shape[1:]))
    return Snapshot(replace(outline, specs=specs), [spec.allocate() for spec in specs])


def to_read(snapshot: Snapshot, writers: int, shards: ShardGroup) -> dict[str, Part]:
    """Files that hold nothing for this process are left out."""
    files: dict[str, Part] = {}
    for file, numbers in _by_file(snapshot.outline).items():
        if writers > 1:
            files[layout.part_of(file, None)] = Part(_divide(snapshot, numbers)[0], {})
        for writer in range(writers):
            part = Part({}, {})
            for key, number in numbers.items():
                tensor, rows = snapshot.tensors[number], snapshot.outline.specs[number].rows
                if rows is not None:
                    there = rows_of(rows, writer, writers)
                    own = rows_of(rows, shards.rank, shards.size)
                    part.tensors[key], part.margins[key] = _overlap(tensor, own, there)
                elif writers == 1:
                    part.tensors[key] = tensor
            if writers == 1:
                files[file] = part
            elif any(tensor.numel() for tensor in part.tensors.values()):
                files[layout.part_of(file, writer)] = part
    return files


def _overlap(tensor: Tensor, own: slice, there: slice) -> tuple[Tensor, tuple[int, int]]:
    """`tensor` is to hold the `own` rows. Returns those of them that are `there`, with margins."""
    start, stop = (min(max(row, there.start), there.stop) for row in (own.start, own.stop))
    row_bytes = math.prod(tensor.shape[1:]) * tensor.itemsize
    margins = (start - there.start) * row_bytes, (there.stop - stop) * row_bytes
    return tensor[start - own.start : stop - own.start], margins


def _divide(
    snapshot: Snapshot, numbers: dict[str, int]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Into whole tensors and shards."""
    divided: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
    for key, number in numbers.items():
        divided[snapshot.outline.specs[number].rows is not None][key] = snapshot.tensors[number]
    return divided


def _by_file(outline: Outline) -> dict[str, dict[str, int]]:
    """Each tensor's number by its key, in the files that one process would write."""
    files: dict[str, dict[str, int]] = {}
    for place, entry in enumerate(outline.entries):
        if entry.owner in outline.modules:
            name, key = f"{entry.owner}.safetensors", entry.key
        else:
            name, key = layout.STATE_FILE, f"{entry.owner}.{entry.key}"
        numbers = files.setdefault(name, {})
        numbers[f"{key}#{place}" if key in numbers else key] = entry.tensor
    return files
