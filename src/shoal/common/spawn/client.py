"""Starting fork servers, and asking them for processes."""

import asyncio
import contextlib
import os
import secrets
import socket
import subprocess
from collections.abc import Sequence

from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.job.launch import module_command
from shoal.common.spawn import warm
from shoal.common.spawn.protocol import SPAWNER_VARIABLE, Ended, Ready, Signal, send_spawn


class Spawner:
    """An agent's side of its spawner."""

    def __init__(self, command: tuple[str, ...], cwd: str) -> None:
        self._cwd = cwd
        if inherited := os.environ.pop(SPAWNER_VARIABLE, None):
            sock = socket.socket(fileno=int(inherited))
            sock.set_inheritable(False)
        else:
            sock, theirs = socket.socketpair()
            with theirs:
                role = "warm" if warm.python_call(command, os.environ, cwd) else "cold"
                _start_server(role, theirs, command)
        self._connection = Connection(sock, wait_at_most(None))

    def fileno(self) -> int:
        return self._connection.socket.fileno()

    def spawn(
        self, key: int, command: tuple[str, ...], env: dict[str, str], outputs: list[int]
    ) -> None:
        send_spawn(self._connection, key, command, env, self._cwd, outputs)

    def signal(self, key: int, number: int) -> None:
        with contextlib.suppress(OSError):  # A dead spawner shows in `receive`.
            self._connection.send(Signal(key, number))

    def receive(self) -> Ready | Ended:
        news: Ready | Ended = self._connection.receive(Ready | Ended)
        return news

    def close(self) -> None:
        """Returns once the spawner has killed everything below it."""
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_WR)
            while True:
                self.receive()


class Template:
    """A job's side of its template."""

    def __init__(self, address: str, process: "subprocess.Popen[bytes] | None" = None) -> None:
        self.address = address
        self._process = process

    @classmethod
    def start(cls, command: Sequence[str]) -> "Template":
        address = f"shoal-template-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")
            listener.listen(socket.SOMAXCONN)
            return cls(address, _start_server("template", listener, command))

    async def clone(self, agent: tuple[str, ...], env: dict[str, str], log: int) -> int:
        """Start `agent` with a warm spawner, and return its process id."""

        def ask() -> int:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(f"\0{self.address}")
                connection = Connection(sock, wait_at_most(None))
                send_spawn(connection, 0, agent, env, "/", [log, log])
                return int(connection.receive(int))

        return await asyncio.to_thread(ask)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def _start_server(
    role: str, sock: socket.socket, command: Sequence[str]
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        module_command("shoal.common.spawn", role, str(sock.fileno()), str(os.getpid()), *command),
        stdin=subprocess.DEVNULL,
        pass_fds=[sock.fileno()],
    )
