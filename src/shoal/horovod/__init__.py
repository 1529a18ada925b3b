"""Horovod's API on Shoal's membership and transports, for programs that run unchanged.

Under Shoal's launchers, `horovod` is another name for this package.
"""

from shoal.horovod.runner import run

__all__ = ["__version__", "run"]

__version__ = "0.28.1"
"""The release whose API this follows."""
