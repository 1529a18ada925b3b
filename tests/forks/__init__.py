"""Shoal's commands, coordinators and etjob launchers, forked from a server that has imported them.

Tests of how these processes start, or of how they look from outside, use the `real_starts` fixture.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from shoal.common.job.launch import module_command
from tests.template import FORKS

_FOLDER = Path(__file__).parent
_DAEMONS = "shoal.controlplane.coordinator", "shoal.compat.etjob"


@contextlib.contextmanager
def serving(*modules, under=()):
    """Yields the address of a server that has imported `modules` too. `under` is a command that
    executes it, as in another network."""
    address = f"shoal-test-forks-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        fd = listener.fileno()
        words = *under, sys.executable, "-m", "tests.forks.server", str(fd), str(os.getpid())
        server = subprocess.Popen(
            [*words, *modules], cwd=_FOLDER.parents[1], stdin=subprocess.DEVNULL, pass_fds=[fd]
        )
    try:
        yield address
    finally:
        server.kill()
        server.wait()


def command_at(address, module, *arguments):
    """Stands in for `python -m`, except that it passes no signal on."""
    return [sys.executable, "-IS", str(_FOLDER / "stub.py"), address, module, *arguments]


def command(module, *arguments):
    if FORKS not in os.environ:
        return [sys.executable, "-m", module, *arguments]
    return command_at(os.environ[FORKS], module, *arguments)


def daemon_command(module, *arguments):
    is_served = module in _DAEMONS and FORKS in os.environ
    return (command if is_served else module_command)(module, *arguments)
