"""A connection for code without an event loop."""

import contextlib
import errno
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from shoal.common.control import wire

Address = tuple[str, int] | str
"""A TCP address, or the name of an abstract Unix socket."""

Wait = Callable[[int, int], None]
"""Blocks until a descriptor is ready for a poll event. It may raise to give up."""


def wait_at_most(seconds: float | None) -> Wait:
    def wait(fd: int, event: int) -> None:
        poller = select.poll()
        poller.register(fd, event)
        # Poll counts milliseconds in 32 bits.
        if not poller.poll(None if seconds is None else min(seconds * 1000, 2**31 - 1)):
            raise TimeoutError(f"no answer in {seconds:g} s")

    return wait


class Connection:
    """Every wait goes through `self.wait`, which is how an owner abandons it at any point."""

    def __init__(self, sock: socket.socket, wait: Wait) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.wait = wait

    @classmethod
    def dial(cls, address: Address, token: str, wait: Wait) -> "Connection":
        unix = isinstance(address, str)
        self = cls(socket.socket(socket.AF_UNIX if unix else socket.AF_INET), wait)
        try:
            code = self.socket.connect_ex(f"\0{address}" if unix else address)
            if code == errno.EINPROGRESS:
                wait(self.socket.fileno(), select.POLLOUT)
                code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            self.introduce(token)
        except BaseException:
            self.close()
            raise
        return self

    def introduce(self, token: str) -> None:
        challenge = wire.nonce()
        self.write(challenge)
        self.write(wire.proof(token, "client", bytes(self._read(wire.NONCE_SIZE))))
        wire.verify(token, "server", challenge, bytes(self._read(wire.PROOF_SIZE)))

    def admit(self, token: str) -> None:
        """The listening side of `introduce`."""
        theirs, challenge = bytes(self._read(wire.NONCE_SIZE)), wire.nonce()
        self.write(challenge)
        wire.verify(token, "client", challenge, bytes(self._read(wire.PROOF_SIZE)))
        self.write(wire.proof(token, "server", theirs))

    def notice_a_dead_host(self) -> None:
        """Within about ten seconds, however long the other side may rightly be silent."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 4), (socket.TCP_KEEPINTVL, 2)):
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)

    def send(self, message: object) -> None:
        self.write(wire.frame(message))

    def receive(self, kind: Any, limit: int = wire.CONTROL_LIMIT) -> Any:
        return wire.parse(self._read(wire.body_size(self._read(wire.LENGTH.size), limit)), kind)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self.wait(self.socket.fileno(), select.POLLOUT)

    def read_into(self, target: memoryview) -> None:
        while target:
            try:
                count = self.socket.recv_into(target)
            except BlockingIOError:
                self.wait(self.socket.fileno(), select.POLLIN)
                continue
            if count == 0:
                raise ConnectionResetError("the connection was closed")
            target = target[count:]

    def hang_up(self) -> None:
        """Unlike `close`, safe while another thread uses the connection."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()  # Closing tells the other side nothing while a forked child has the socket.
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer))
        return buffer
