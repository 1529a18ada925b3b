"""The helpers of `horovod.common.util` that programs use."""

# ruff: noqa: F401
import itertools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TypeVar

import torch

from shoal.horovod.collectives.algorithms import shares
from shoal.horovod.common.basics import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    mpi_built,
    nccl_built,
    rocm_built,
)

T = TypeVar("T")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    return ext_base_name in ("torch", "tensorflow") and find_spec(ext_base_name) is not None


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Nothing has to be built, so a front end such as "horovod.torch" needs only its framework."""
    if not extension_available(ext_name.removeprefix("horovod.").partition(".")[0]):
        raise ImportError(
            f"{ext_name} is not available: Shoal serves horovod.torch and horovod.tensorflow, "
            "each if its framework is installed",
            name=ext_name,
        )


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    if not extension_available(ext_base_name):
        return False
    if ext_base_name == "torch":
        return torch.accelerator.is_available()
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1


def split_list(items: Sequence[T], n: int) -> list[Sequence[T]]:
    """Into `n` parts, of which the first are longer by one."""
    edges = itertools.accumulate(shares(len(items), n), initial=0)
    return [items[start:end] for start, end in itertools.pairwise(edges)]
