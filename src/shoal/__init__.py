"""Elastic PyTorch training: workers join, leave and die, and the weights stay the same."""

from typing import TYPE_CHECKING

from shoal.errors import ShoalError

__all__ = ["Run", "ShoalError", "Step", "join"]

if TYPE_CHECKING:
    from shoal.training import Run, Step, join
else:

    def __getattr__(name: str) -> object:
        # Importing torch takes seconds, which the command line and the agents must not pay.
        if name not in __all__:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module("shoal.training"), name)
