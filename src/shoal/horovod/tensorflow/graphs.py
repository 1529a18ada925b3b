"""TensorFlow 1 is refused."""

from typing import NoReturn

from shoal.errors import UsageError


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} belongs to TensorFlow 1's graphs and sessions, which Shoal does not run; use "
        "hvd.DistributedGradientTape with hvd.broadcast_variables, or horovod.tensorflow.keras"
    )


def BroadcastGlobalVariablesHook(root_rank: int = 0, device: str = "") -> NoReturn:
    refuse("BroadcastGlobalVariablesHook")


def broadcast_global_variables(root_rank: int = 0) -> NoReturn:
    refuse("broadcast_global_variables")
