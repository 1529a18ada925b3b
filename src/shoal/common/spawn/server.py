"""The two fork servers.

A *spawner* is the parent of one worker's replicas. It outlives its agent just long enough to
kill all that they started, so not even SIGKILL to an agent leaves a process behind.

A *template* serves a whole job on one machine. It imports torch once and clones itself into an
agent with a spawner, so a new worker starts warm too.

Both return only in a forked child, with the call that the child is to run.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
from typing import NoReturn

import psutil

from shoal.common import linux
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.job.command import execute
from shoal.common.spawn import warm
from shoal.common.spawn.protocol import (
    SPAWNER_VARIABLE,
    Ended,
    Ready,
    Signal,
    Spawn,
    receive_outputs,
)

_STOP_SIGNALS = (*linux.STOP_SIGNALS, signal.SIGHUP)
_CREDENTIALS = struct.Struct("iII")


def ignore_stop_signals() -> None:
    """They are sent to whole trees of processes, and are the agent's and replicas' business."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def serve_agent(sock: socket.socket) -> warm.PythonCall:
    linux.adopt_orphans()
    agent = Connection(sock, wait_at_most(None))
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, int] = {}
    spawner = os.getpid()
    try:
        agent.send(Ready())
        while True:
            if woken in select.select([sock.fileno(), woken], [], [])[0]:
                os.read(woken, 4096)
                _reap(agent, children)
                continue
            request = agent.receive(Spawn | Signal)
            if isinstance(request, Signal):
                for pid, key in children.items():
                    if key == request.key:
                        linux.signal_group(pid, request.number)
                continue
            outputs = receive_outputs(agent)
            # Held back until the child has its own handlers, or an early one would be lost.
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            if (pid := os.fork()) == 0:
                break
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            with contextlib.suppress(OSError):  # Whichever side gets there first.
                os.setpgid(pid, pid)
            children[pid] = request.key
            for fd in outputs:
                os.close(fd)
    except OSError:
        _kill_descendants()
    signal.set_wakeup_fd(-1)
    for number in (*_STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.setpgid(0, 0)
    linux.die_with_parent(spawner)
    sock.close()
    os.close(woken)
    os.close(wake)
    _set_up_child(request, outputs)
    return warm.python_call(request.command, os.environ, request.cwd) or _execute(request)


def serve_job(listener: socket.socket) -> warm.PythonCall:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Agents are watched by id, not waited for.
    while True:
        sock = listener.accept()[0]
        with sock, contextlib.suppress(OSError):
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] != os.getuid():
                continue
            client = Connection(sock, wait_at_most(None))
            request, outputs = client.receive(Spawn), receive_outputs(client)
            if (pid := os.fork()) == 0:
                break
            for fd in outputs:
                os.close(fd)
            client.send(pid)
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    _set_up_child(request, outputs)
    for_agent, for_spawner = socket.socketpair()
    if os.fork() == 0:
        for_agent.close()
        return serve_agent(for_spawner)
    for_agent.set_inheritable(True)
    os.environ[SPAWNER_VARIABLE] = str(for_agent.fileno())
    return _execute(request)


def _reap(agent: Connection, children: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            key = children.pop(ended.si_pid, None)
            if key is not None:  # Before it is reaped, while the id cannot be anyone else's.
                linux.signal_group(ended.si_pid, signal.SIGKILL)
            status = os.waitpid(ended.si_pid, 0)[1]
            if key is not None:
                agent.send(Ended(key, os.waitstatus_to_exitcode(status)))


def _kill_descendants() -> NoReturn:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
    os._exit(0)


def _set_up_child(request: Spawn, outputs: list[int]) -> None:
    for target, fd in enumerate(outputs, start=1):
        os.dup2(fd, target)
        os.close(fd)
    os.environb.clear()
    os.environb.update(request.env)
    try:
        os.chdir(request.cwd)
    except OSError as error:
        _give_up(f"cannot enter {request.cwd}: {error.strerror}")


def _execute(request: Spawn) -> NoReturn:
    try:
        execute(request.command, os.environ)
    except OSError as error:
        _give_up(f"cannot run {request.command[0]}: {error.strerror}")


def _give_up(message: str) -> NoReturn:
    print(f"shoal: {message}", file=sys.stderr, flush=True)
    os._exit(127)
