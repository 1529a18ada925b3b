"""`horovod.tensorflow.functions`."""

from shoal.horovod.common.calls import allgather_object, broadcast_object
from shoal.horovod.tensorflow.mpi_ops import broadcast_variables

__all__ = ["allgather_object", "broadcast_object", "broadcast_variables"]
