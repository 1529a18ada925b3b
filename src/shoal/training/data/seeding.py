"""Random draws that depend on where in the job they are made, not on who makes them."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from shoal.distributed.devices import accelerator_in_use

Key = tuple[int | str, ...]

GLOBAL_GENERATORS = (
    torch.default_generator,
    vars(np.random.mtrand)["_rand"],
    vars(random)["_inst"],
)

digest = xxhash.xxh3_64_intdigest


def derive(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def reseed(*key: int | str) -> None:
    seed = derive(*key)
    # Not torch.manual_seed, which is slow and would touch the GPU in a loader process.
    torch.default_generator.manual_seed(seed)
    if accelerator := accelerator_in_use():
        accelerator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def digests() -> dict[str, int]:
    """Of each global generator's whole state, which includes a normal value that it has cached."""
    _, key, *rest = np.random.get_state()
    _, words, normal = random.getstate()
    accelerator = accelerator_in_use()
    on_gpu = accelerator.get_rng_state().numpy().tobytes() if accelerator else b""
    return {
        "torch": digest(torch.get_rng_state().numpy().tobytes()),
        "the GPU": digest(on_gpu),
        "numpy.random": digest(np.asarray(key).tobytes() + repr(rest).encode()),
        "random": digest(repr((hash(words), normal)).encode()),
    }


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = accelerator_in_use()
    on_cpu, on_gpu = torch.get_rng_state(), accelerator and accelerator.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        if accelerator:
            accelerator.set_rng_state(on_gpu)
