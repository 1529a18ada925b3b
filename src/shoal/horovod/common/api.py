"""The names that every front end has."""

# ruff: noqa: F401, F403
from shoal.horovod.common.basics import *
from shoal.horovod.common.calls import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    allgather_object,
    barrier,
    broadcast_object,
    join,
)
from shoal.horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
