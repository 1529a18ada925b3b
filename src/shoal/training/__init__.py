"""The loop that a training script sees."""

from shoal.training.data.streams import Streams
from shoal.training.run import Run
from shoal.training.start import join
from shoal.training.step import Step

__all__ = ["Run", "Step", "Streams", "join"]
