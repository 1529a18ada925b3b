"""`horovod.torch`."""

# ruff: noqa: F401, F403
from shoal.horovod.common.api import *
from shoal.horovod.common.exceptions import HorovodInternalError
from shoal.horovod.torch import elastic
from shoal.horovod.torch.compression import Compression
from shoal.horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters
from shoal.horovod.torch.mpi_ops import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    poll,
    reducescatter,
    reducescatter_async,
    sparse_allreduce_async,
    synchronize,
)
from shoal.horovod.torch.optimizer import DistributedOptimizer
from shoal.horovod.torch.sync_batch_norm import SyncBatchNorm
