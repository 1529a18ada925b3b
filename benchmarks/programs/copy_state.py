"""Time plain copies of a model's weights and Adam moments, and print the result as JSON."""

import json
import mmap
import sys
import time
from typing import cast

import torch

from benchmarks.plan import Model
from benchmarks.programs import models


def back_free_memory(size: int) -> None:
    """Touch pages and hand them back to the kernel.

    A virtual machine gets a page from its host at first use. That is far slower than an ordinary
    page fault, and would make the baseline easy to beat.
    """
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def main(model: Model) -> None:
    torch.set_num_threads(1)
    weights = [parameter.detach() for parameter in models.build(model).model.parameters()]
    state = weights + [torch.ones_like(weight) for weight in weights for _ in range(2)]
    back_free_memory(sum(tensor.nbytes for tensor in state))

    started = time.monotonic()
    copies = [tensor.clone() for tensor in state]
    cloned = time.monotonic()
    for copy, tensor in zip(copies, state, strict=True):
        copy.copy_(tensor)
    copied = time.monotonic()

    result = {
        "new_memory_ms": 1000 * (cloned - started),
        "touched_memory_ms": 1000 * (copied - cloned),
        "gradient_bytes": sum(weight.nbytes for weight in weights),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(cast(Model, sys.argv[1]))
