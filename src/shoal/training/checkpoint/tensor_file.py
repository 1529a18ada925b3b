"""Safetensors files, streamed with a checksum.

The safetensors library wants a local path or the whole file in memory. Checkpoints go to object
stores too, and are as large as memory allows, so the format's few rules are followed here.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import xxhash
from torch import Tensor

from shoal.common.checkpoint_format.safetensors_file import HEADER_LENGTH, encode_header
from shoal.training.state.tensors import dtype_name, raw_bytes

_LONGEST_HEADER = 100_000_000
_BLOCK = 8 << 20
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


def write(file: BinaryIO | None, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum. With no file, that is all it does."""
    described = {}
    for key, tensor in _in_file_order(tensors):
        dtype = _DTYPES.get(dtype_name(tensor.dtype))
        # A type that the format lacks is stored as its bytes.
        shape = list(tensor.shape) if dtype else [tensor.nbytes]
        described[key] = dtype or "U8", shape, tensor.nbytes
    checksum = xxhash.xxh3_128()
    for block in itertools.chain([memoryview(encode_header(described))], _blocks(tensors)):
        checksum.update(block)
        if file:
            file.write(block)
    return checksum.hexdigest()


def read_into(
    file: BinaryIO, tensors: dict[str, Tensor], margins: Mapping[str, tuple[int, int]]
) -> str | None:
    """Fill tensors like those that were written. Returns the checksum, or None if cut short.

    Where only some of a tensor's rows are wanted, `margins` has its bytes before and after them.
    """
    prefix = file.read(HEADER_LENGTH.size)
    if len(prefix) < HEADER_LENGTH.size:
        return None
    header = file.read(min(HEADER_LENGTH.unpack(prefix)[0], _LONGEST_HEADER))
    checksum = xxhash.xxh3_128(prefix + header)
    for key, tensor in _in_file_order(tensors):
        (before, after), wanted = margins.get(key, (0, 0)), raw_bytes(tensor)
        for size, target in ((before, None), (len(wanted), wanted), (after, None)):
            for start in range(0, size, _BLOCK):
                data = file.read(length := min(_BLOCK, size - start))
                if len(data) < length:
                    return None
                if target is not None:
                    target[start : start + length] = data
                checksum.update(data)
    checksum.update(file.read(1))
    return checksum.hexdigest()


def _in_file_order(tensors: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
    # Wide types first keeps every tensor aligned, for readers that map the file.
    return sorted(tensors.items(), key=lambda item: -item[1].element_size())


def _blocks(tensors: dict[str, Tensor]) -> Iterator[memoryview]:
    for _, tensor in _in_file_order(tensors):
        data = raw_bytes(tensor)
        for start in range(0, len(data), _BLOCK):
            yield data[start : start + _BLOCK]
