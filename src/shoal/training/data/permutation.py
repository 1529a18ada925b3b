"""A shuffle that is computed, not stored: any part of it, at any size, in constant memory."""

import numpy as np
from numpy.typing import NDArray

from shoal.training.data.seeding import derive

_ROUNDS = 8
_MIN_HALF_BITS = 3  # Narrower halves leave small shuffles visibly uneven.

_Values = NDArray[np.uint64]


def shuffled(size: int, start: int, stop: int, key: tuple[int, ...]) -> list[int]:
    """Entries `start` to `stop` of the permutation of range(size) that `key` selects.

    A Feistel network permutes the next larger power of four. A value that lands outside the range
    is sent through again until it is inside, which keeps the map one to one.
    """
    half_bits = max(((size - 1).bit_length() + 1) // 2, _MIN_HALF_BITS)
    round_keys = [np.uint64(derive(*key, "shuffle", number)) for number in range(_ROUNDS)]
    values = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], half_bits, round_keys)
        outside = outside[values[outside] >= size]
    indices: list[int] = values.tolist()
    return indices


def _feistel(values: _Values, half_bits: int, round_keys: list[np.uint64]) -> _Values:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in round_keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    joined: _Values = (left << shift) | right
    return joined


def _mix(values: _Values) -> _Values:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
