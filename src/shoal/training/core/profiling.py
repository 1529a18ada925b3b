"""The ranges in which a step shows in `torch.profiler`."""

import contextlib

import torch
from torch.profiler import record_function

_NO_RANGE = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Torch's own makes two operator calls even with no profiler, which a small model feels."""
    return record_function(name) if torch._C._autograd._profiler_enabled() else _NO_RANGE
