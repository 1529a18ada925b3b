"""What a fork server is asked, and what it answers."""

import os
import select
import socket

from msgspec import Struct

from shoal.common.control.connection import Connection

SPAWNER_VARIABLE = "SHOAL_SPAWNER_FD"


class Spawn(Struct, frozen=True, tag=True):
    """Followed by two descriptors, for standard output and error."""

    key: int
    command: tuple[str, ...]
    env: dict[bytes, bytes]
    cwd: str


class Signal(Struct, frozen=True, tag=True):
    key: int
    number: int


class Ready(Struct, frozen=True, tag=True):
    """A spawner has imported what it will."""


class Ended(Struct, frozen=True, tag=True):
    key: int
    code: int


def send_spawn(
    connection: Connection,
    key: int,
    command: tuple[str, ...],
    env: dict[str, str],
    cwd: str,
    outputs: list[int],
) -> None:
    encoded = {os.fsencode(name): os.fsencode(text) for name, text in env.items()}
    connection.send(Spawn(key, command, encoded, cwd))
    connection.wait(connection.socket.fileno(), select.POLLOUT)
    socket.send_fds(connection.socket, [b"\0"], outputs)


def receive_outputs(connection: Connection) -> list[int]:
    connection.wait(connection.socket.fileno(), select.POLLIN)
    outputs = socket.recv_fds(connection.socket, 1, 2)[1]
    if len(outputs) != 2:
        raise ConnectionResetError("the connection was closed")
    return outputs
