"""A connection for code without an event loop."""

import contextlib
import errno
import os
import select
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal.common import network
from shoal.common.control import wire

if TYPE_CHECKING:
    from shoal.common.control.tls import Session

Address = tuple[str, int] | str
"""A TCP address, or the name of an abstract Unix socket."""

_CHUNK = 1 << 18
"""The most to encrypt, or to take from the socket for decrypting, at a time."""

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
        self._session: Session | None = None

    @classmethod
    def dial(cls, address: Address, token: str, wait: Wait) -> "Connection":
        unix = isinstance(address, str)
        self = cls(socket.socket(socket.AF_UNIX if unix else network.family_of(address[0])), wait)
        try:
            code = self.socket.connect_ex(f"\0{address}" if unix else address)
            if code == errno.EINPROGRESS:
                wait(self.socket.fileno(), select.POLLOUT)
                code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            self.introduce(token, crosses_hosts=self.crosses_hosts)
        except BaseException:
            self.close()
            raise
        return self

    def introduce(self, token: str, *, crosses_hosts: bool = True) -> None:
        """A socket that was not dialled here may be one end of a tunnel."""
        handshake = wire.Handshake(token, "client", crosses_hosts=crosses_hosts)
        self.write(handshake.opening)
        self._hear_opening(handshake)
        self.write(handshake.proof())
        handshake.verify(self._read(wire.PROOF_SIZE))
        if handshake.needs_tls:
            self._start_tls(token, "client")

    def admit(self, token: str) -> None:
        """The listening side of `introduce`."""
        handshake = wire.Handshake(token, "server", crosses_hosts=self.crosses_hosts)
        self._hear_opening(handshake)
        self.write(handshake.opening)
        try:
            handshake.verify(self._read(wire.PROOF_SIZE))
        except wire.ProtocolError:
            self.write(wire.REFUSAL)
            raise
        self.write(handshake.proof())
        if handshake.needs_tls:
            self._start_tls(token, "server")

    @property
    def local_host(self) -> str:
        return network.host_of(self.socket.getsockname())

    @property
    def crosses_hosts(self) -> bool:
        return network.crosses_hosts(self.socket.getsockname(), self.socket.getpeername())

    @property
    def has_unread(self) -> bool:
        """Whoever polls the socket must ask this too."""
        return self._session is not None and self._session.has_unread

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
        if self._session is None:
            self._send(data)
            return
        whole = memoryview(data)
        for start in range(0, len(whole), _CHUNK):
            self._send(self._session.encrypt(whole[start : start + _CHUNK]))

    def read_into(self, target: memoryview) -> None:
        while target:
            if self._session is None:
                target = target[self._receive_into(target) :]
            elif count := self._session.decrypt_into(target):
                target = target[count:]
            else:
                self._feed(self._session)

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

    def _hear_opening(self, handshake: wire.Handshake) -> None:
        handshake.hear_greeting(self._read(wire.GREETING_SIZE))
        handshake.hear_nonce(self._read(wire.NONCE_SIZE))

    def _start_tls(self, token: str, side: wire.Side) -> None:
        from shoal.common.control.tls import Session  # A job on one machine does without.

        session, self._inbox = Session(token, side), memoryview(bytearray(_CHUNK))
        self._send(session.advance())
        while not session.is_established:
            self._feed(session)
            self._send(session.advance())
        self._session = session

    def _feed(self, session: "Session") -> None:
        session.feed(self._inbox[: self._receive_into(self._inbox)])

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self.wait(self.socket.fileno(), select.POLLOUT)

    def _receive_into(self, target: memoryview) -> int:
        while True:
            try:
                if count := self.socket.recv_into(target):
                    return count
                raise ConnectionResetError("the connection was closed")
            except BlockingIOError:
                self.wait(self.socket.fileno(), select.POLLIN)
