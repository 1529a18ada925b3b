"""Lets a torch.distributed program ask for the backend `ddl`.

Importing torch calls `install`, through an entry point that is on the path only under ddlrun.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist


def install() -> None:
    real = dist.init_process_group

    @functools.wraps(real)
    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        if backend and backend.lower() == "ddl":
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        real(backend, *args, **kwargs)

    dist.init_process_group = init_process_group
