"""The template that the tests' jobs share. It is Shoal's own, but for some shortcuts.

It imports more, and keeps that in huge pages. Its clones go on as agents, where they would start a
new Python for that, unless the test has the `real_starts` fixture or other settings for Python. And
as a replica exits, Python would take torch apart, which costs a third of a short job's CPU: tests
of how a script ends use `whole_exits`.
"""

import atexit
import contextlib
import ctypes
import os
import runpy
import signal
import socket
import threading
import traceback
import weakref

import psutil

from shoal.common.job.command import execute
from shoal.common.spawn import server, warm
from shoal.common.spawn.protocol import SPAWNER_VARIABLE

WHOLE_EXITS = "SHOAL_TEST_WHOLE_EXITS"
FORKS = "SHOAL_TEST_FORKS"
"""The address of the server in `tests/forks`. Without it, processes start as they do for users."""
LEND_THE_SPAWNER = ("lend-the-spawner",)
"""In place of an agent's command. The spawner's socket is sent over standard output."""
_AGENT = "shoal.controlplane.agent"
_MADV_COLLAPSE = 25
_PRELOAD = (
    f"{_AGENT}.agent",
    "shoal.client.folder_job",
    "fsspec.implementations.local",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
)


def read_at_start(env):
    """A process that differs from a warm one in these needs a new Python."""
    prefixes = b"PYTHON", b"LANG", b"LC_", b"TZ", b"FSSPEC_"
    return {name: {*text.split(b":")} for name, text in env.items() if name.startswith(prefixes)}


def use_huge_pages():
    """A fork copies an entry for each page, and an exit frees it. The kernel may decline."""
    advise = ctypes.CDLL(None).madvise
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-p" and region.path in ("[anon]", "[heap]"):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            advise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def _execute(command, env):
    if command == LEND_THE_SPAWNER:
        socket.send_fds(socket.socket(fileno=1), [b"\0"], [int(env[SPAWNER_VARIABLE])])
        os._exit(0)
    if _AGENT not in command or FORKS not in env or read_at_start(os.environb) != _own_settings:
        execute(command, env)
    try:
        _shed_what_exec_would()
        os.chdir(env["SHOAL_HOME"])  # Its lab finds it by that: /proc shows the old environment.
        runpy.run_module(_AGENT, run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _preload(preload=warm.preload):
    preload()
    _imports_finalizers.update(each for each in weakref.finalize._registry if each.atexit)
    _finalize_imports_at_exit(False)
    use_huge_pages()


def _finalize_imports_at_exit(is_wanted):
    """They unregister each of torch's operators."""
    for finalizer in _imports_finalizers:
        finalizer.atexit = is_wanted


def _shed_what_exec_would():
    for fd in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if not os.get_inheritable(fd):
                os.close(fd)
    for number in server._STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    _own_settings = read_at_start(os.environb)
    _imports_finalizers = set()
    warm._PRELOAD += _PRELOAD
    warm.preload, server.execute = _preload, _execute
    status = 0
    try:
        runpy.run_module("shoal.common.spawn")
    except SystemExit as leaving:
        if not isinstance(status := leaving.code or 0, int) or WHOLE_EXITS in os.environ:
            raise
    finally:
        if WHOLE_EXITS in os.environ:
            _finalize_imports_at_exit(True)
    if WHOLE_EXITS not in os.environ:
        threading._shutdown()
        atexit._run_exitfuncs()
        os._exit(status)
