"""Lightning, resized in place and with the same bits."""

from shoal.training.adapters.lightning.strategy import ShoalStrategy

__all__ = ["ShoalStrategy"]
