"""Shoal against DDP, torchrun and torchft on the same work: `python -m benchmarks --help`.

`measures` decide what is run and timed, `jobs` start and disturb the contenders, and `programs` are
what those run. Only `programs` import torch, so the driver shares no pages with what it measures.
Linux only: memory and traffic are read from /proc.
"""
