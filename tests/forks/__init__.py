"""Shoal's commands and daemons, forked from a server that has imported them already.

Tests of how these processes start, or of how they look from outside, use the `real_starts` fixture.
"""

import os
import sys
from pathlib import Path

from shoal.common.job.launch import module_command
from tests.template import FORKS

_DAEMONS = "shoal.controlplane.coordinator", "shoal.compat.etjob"


def command(module, *arguments):
    """Stands in for `python -m`, except that it passes no signal on."""
    if FORKS not in os.environ:
        return [sys.executable, "-m", module, *arguments]
    stub = str(Path(__file__).with_name("stub.py"))
    return [sys.executable, "-IS", stub, os.environ[FORKS], module, *arguments]


def daemon_command(module, *arguments):
    is_served = module in _DAEMONS and FORKS in os.environ
    return (command if is_served else module_command)(module, *arguments)
