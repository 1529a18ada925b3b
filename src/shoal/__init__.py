"""Elastic PyTorch training: workers join, leave and die, and the weights stay the same."""

from typing import TYPE_CHECKING

from shoal.errors import JobFailedError, ShoalError

__all__ = [
    "Job",
    "JobFailedError",
    "Run",
    "ShoalError",
    "Step",
    "Streams",
    "apply",
    "get",
    "jobs",
    "join",
    "submit",
]

if TYPE_CHECKING:
    from shoal.api.functions import apply, get, jobs, submit
    from shoal.api.job import Job
    from shoal.training import Run, Step, Streams, join
else:

    def __getattr__(name: str) -> object:
        # Importing torch takes seconds, which the command line and the agents must not pay.
        if name not in __all__:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        from importlib import import_module

        homes = dict.fromkeys(("Run", "Step", "Streams", "join"), "training") | {"Job": "api.job"}
        return getattr(import_module(f"shoal.{homes.get(name, 'api.functions')}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
