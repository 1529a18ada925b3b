"""python -m tests.forks.server LISTENER PARENT [MODULE...]"""

import fcntl
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import struct
import sys
import types

from shoal.backends import local
from shoal.cli.main import COMMAND_MODULES
from shoal.common import linux
from shoal.common.job import launch
from tests import forks
from tests.template import read_at_start, use_huge_pages

PRELOAD = (
    *COMMAND_MODULES,
    "shoal.compat.etjob.launcher",
    "shoal.controlplane.agent.agent",
    "shoal.controlplane.coordinator.server",
    "fsspec",
    "yaml",
)


def serve(listener):
    """Returns only in a forked child, with its stub's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        stub = listener.accept()[0]
        credentials = stub.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] == os.getuid() and os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return stub
        stub.close()


def run_for(stub):
    request, received, *_ = socket.recv_fds(stub, 1 << 20, 64)
    argv, env, cwd, umask, numbers = marshal.loads(request)
    fds = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    if pid := os.fork():
        for fd in fds:
            os.close(fd)
        stub.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    stub.close()
    for fd, number in zip(fds, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.setsid()
    os.chdir(cwd)
    os.umask(umask)
    if read_at_start(env) != read_at_start(os.environb):
        os.execve(sys.executable, launch.module_command(*argv), env)
    os.environb.clear()
    os.environb.update(env)
    launch.module_command = forks.daemon_command
    if local.TEMPLATE_VARIABLE in os.environ:  # It is up already, so any program's agents use it.
        local.warm = types.SimpleNamespace(python_call=lambda *_: True)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    linux.die_with_parent(int(sys.argv[2]))
    for module in (*PRELOAD, *sys.argv[3:]):
        importlib.import_module(module)
    gc.freeze()
    use_huge_pages()
    os.chdir("/")
    run_for(serve(socket.socket(fileno=int(sys.argv[1]))))
