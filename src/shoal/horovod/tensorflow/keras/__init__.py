"""`horovod.tensorflow.keras`, for Keras 3 on TensorFlow."""

# ruff: noqa: F401, F403
from shoal.horovod.common.api import *
from shoal.horovod.tensorflow.compression import Compression
from shoal.horovod.tensorflow.gradients import DistributedOptimizer, PartialDistributedOptimizer
from shoal.horovod.tensorflow.graphs import broadcast_global_variables
from shoal.horovod.tensorflow.keras import callbacks, elastic
from shoal.horovod.tensorflow.keras.functions import allgather, allreduce, broadcast, load_model
from shoal.horovod.tensorflow.mpi_ops import broadcast_variables
