"""init, ranks, and what this build can do."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from shoal.errors import UsageError
from shoal.horovod.common.world import World

if TYPE_CHECKING:
    from shoal.horovod.common.process_sets import ProcessSet

_HEAD_START = 1.0

_until_exit = contextlib.ExitStack()
_world: World | None = None
_is_initialized = False
subsets: "dict[tuple[int, ...], ProcessSet]" = {}
"""The process sets in use, by their ranks."""


def world() -> World:
    if _world is None or not _is_initialized:
        raise UsageError("Horovod has not been initialized; call hvd.init() first")
    return _world


def init(comm: object = None, process_sets: "Sequence[ProcessSet] | str | None" = None) -> None:
    global _world, _is_initialized
    if comm is not None and not (isinstance(comm, list) and not comm):
        raise UsageError("hvd.init takes no communicator, as there is no MPI; use process_sets")
    if _is_initialized:
        return
    if _world is None:
        _world = World(_until_exit)
        atexit.register(_on_exit, os.getpid())
    _world.start()
    _is_initialized = True
    for process_set in () if isinstance(process_sets, str) else process_sets or ():
        process_set._register()


def shutdown() -> None:
    global _is_initialized
    if _is_initialized:
        world().engine.close(linger=bool(subsets))
        for process_set in list(subsets.values()):
            process_set._unregister()
        _is_initialized = False


def _on_exit(pid: int) -> None:
    if os.getpid() == pid and _world:
        shutdown()
        _until_exit.close()
        if _world.engine.has_lost_a_call:
            # The rank that caused this should be seen to end first, since it decides the status.
            sys.stdout.flush()
            time.sleep(_HEAD_START)


def is_initialized() -> bool:
    return _is_initialized


def rank() -> int:
    return world().ranks.rank


def last_rank() -> int | None:
    """Also after `shutdown`. None if `init` was never called."""
    return _world.ranks.rank if _world else None


def size() -> int:
    return world().ranks.size


def local_rank() -> int:
    return world().ranks.local_rank


def local_size() -> int:
    return world().ranks.local_size


def cross_rank() -> int:
    return world().ranks.cross_rank


def cross_size() -> int:
    return world().ranks.cross_size


def is_homogeneous() -> bool:
    return world().ranks.is_homogeneous


def gloo_built(verbose: bool = False) -> bool:
    return torch.distributed.is_gloo_available()


def nccl_built(verbose: bool = False) -> int:
    """NCCL's version code, or 0."""
    if not torch.distributed.is_nccl_available():
        return 0
    major, minor, patch = torch.cuda.nccl.version()[:3]
    return int(major * 10_000 + minor * 100 + patch)


def cuda_built(verbose: bool = False) -> bool:
    return torch.version.cuda is not None


def rocm_built(verbose: bool = False) -> bool:
    return torch.version.hip is not None


def _absent(verbose: bool = False) -> bool:
    return False


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    print(f"shoal: no timeline is written to {file_path}; use a profiler", file=sys.stderr)


def stop_timeline() -> None:
    pass


gloo_enabled = gloo_built
mpi_built = mpi_enabled = mpi_threads_supported = ddl_built = ccl_built = _absent


class HorovodBasics:
    """This module's functions, as methods."""

    def __init__(self, *library_path: str) -> None:
        vars(self).update({name: globals()[name] for name in __all__})


__all__ = [
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
