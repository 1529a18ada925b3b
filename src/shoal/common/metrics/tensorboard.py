"""Scalars in TensorBoard's format.

Its own writer needs protobuf, NumPy and a thread, and one process for a file. Here each leader in
turn appends to one file, and only three small messages are needed.
"""

import struct
import time

import google_crc32c

FILE = "events.out.tfevents.0.shoal"


def opening() -> bytes:
    return _event(0, _nested(3, b"brain.Event:2")) + restart(0)


def restart(step: int) -> bytes:
    """Makes TensorBoard drop what it has from that step on."""
    return _event(step, _nested(7, b"\x08\x01"))


def scalars(step: int, values: dict[str, object]) -> bytes:
    entries = [
        _nested(1, _nested(1, name.encode()) + b"\x15" + _single(value))
        for name, value in values.items()
        if isinstance(value, int | float) and name != "step"
    ]
    return _event(step, _nested(5, b"".join(entries))) if entries else b""


def _event(step: int, content: bytes) -> bytes:
    data = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _nested(field: int, data: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _single(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
