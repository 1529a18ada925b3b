"""`horovod.tensorflow`, for TensorFlow 2: eagerly, and inside `tf.function`."""

# ruff: noqa: F401, F403
from importlib.util import find_spec as _find_spec

from shoal.errors import missing_extra as _missing_extra

if _find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        str(_missing_extra("tensorflow", "horovod.tensorflow")), name="tensorflow"
    )

from shoal.horovod.common.api import *
from shoal.horovod.tensorflow import elastic
from shoal.horovod.tensorflow.compression import Compression
from shoal.horovod.tensorflow.gradients import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
)
from shoal.horovod.tensorflow.graphs import BroadcastGlobalVariablesHook, broadcast_global_variables
from shoal.horovod.tensorflow.mpi_ops import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    local_rank_op,
    local_size_op,
    rank_op,
    reducescatter,
    size_op,
)
from shoal.horovod.tensorflow.sync_batch_norm import SyncBatchNormalization
