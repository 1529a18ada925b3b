"""Keeping other code from mistaking a replica's processes, or a process's rows, for the whole."""

import functools
import sys
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shoal.errors import UsageError

_FOR_THE_SHARDS = ("shoal.", "torch.distributed.", "peft.utils.integrations")


@functools.cache
def guard() -> None:
    """Losses and metrics add up over torch's default group wherever they find one, and its size is
    the number of shards. So only code that handles the shards is told of it."""
    real = dist.is_initialized

    def is_initialized() -> bool:
        return sys._getframe(1).f_globals.get("__name__", "").startswith(_FOR_THE_SHARDS) and real()

    dist.is_initialized = is_initialized
    DTensor.__reduce_ex__ = _refuse_to_pickle  # type: ignore[method-assign]


def _refuse_to_pickle(*_: Any) -> NoReturn:
    raise UsageError(
        "with --shards, torch.save would write only this process's rows of a weight; let every "
        "process call the trainer's save_model or save_checkpoint"
    )
