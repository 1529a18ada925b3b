"""Horovod's API on Shoal's membership and transports, for programs that run unchanged.

Under Shoal's launchers, `horovod` is another name for this package.
"""

__version__ = "0.28.1"
"""The release whose API this follows."""
