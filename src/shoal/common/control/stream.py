"""A connection for code on an event loop."""

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING, Any, cast

from shoal.common import network
from shoal.common.control import wire
from shoal.common.network import Address

if TYPE_CHECKING:
    from shoal.common.control.tls import Session

_CHUNK = 1 << 16
_CONNECT_TIMEOUT = 2.5
"""Callers try again, which is quicker than the kernel's ever longer waits."""


class _ReadToTheEnd(asyncio.Protocol):
    """asyncio drops what is unread when a write fails or the peer resets the connection. Those
    are the last messages of a process that has exited, and they say why it did."""

    def __init__(self, transport: asyncio.BaseTransport) -> None:
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        self._socket = transport.get_extra_info("socket")

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        with contextlib.suppress(OSError):  # The transport closes the socket only after this.
            while exc and (data := os.read(self._socket.fileno(), _CHUNK)):
                self._inner.data_received(data)
        self._inner.connection_lost(None)


class Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._session: Session | None = None
        writer.transport.set_protocol(_ReadToTheEnd(writer.transport))

    @classmethod
    async def dial(cls, address: Address, token: str) -> "Stream":
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            if network.is_literal(address[0]):
                family = network.family_of(address[0])
            else:
                family = await asyncio.to_thread(network.family_of, address[0])
            self = cls(*await asyncio.open_connection(*address, family=family))
        try:
            async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
                handshake = wire.Handshake(token, "client", crosses_hosts=self.crosses_hosts)
                self._writer.write(handshake.opening)
                await self._hear_opening(handshake)
                self._writer.write(handshake.proof())
                handshake.verify(await self._read(wire.PROOF_SIZE))
                if handshake.needs_tls:
                    await self._start_tls(token, "client")
        except BaseException as error:
            self._writer.close()
            if isinstance(error, OSError) and not isinstance(error, wire.ProtocolError):
                raise wire.ProtocolError("what listens there does not answer as Shoal") from error
            raise
        return self

    async def admit(self, token: str) -> None:
        """The listening side of `dial`."""
        async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
            handshake = wire.Handshake(token, "server", crosses_hosts=self.crosses_hosts)
            await self._hear_opening(handshake)
            self._writer.write(handshake.opening)
            try:
                handshake.verify(await self._read(wire.PROOF_SIZE))
            except wire.ProtocolError:
                self._writer.write(wire.REFUSAL)
                raise
            self._writer.write(handshake.proof())
            if handshake.needs_tls:
                await self._start_tls(token, "server")

    @property
    def local_host(self) -> str:
        return network.host_of(self._writer.get_extra_info("sockname"))

    @property
    def crosses_hosts(self) -> bool:
        return network.crosses_hosts(*map(self._writer.get_extra_info, ("sockname", "peername")))

    @property
    def unsent(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    @property
    def is_over(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: object) -> None:
        """Never blocks or fails; a broken connection shows in `receive`."""
        if not self._writer.is_closing():
            frame = wire.frame(message)
            with contextlib.suppress(wire.ProtocolError):
                self._writer.write(self._session.encrypt(frame) if self._session else frame)

    async def receive(self, kind: Any) -> Any:
        size = wire.body_size(await self._read(wire.LENGTH.size), wire.CONTROL_LIMIT)
        return wire.parse(await self._read(size), kind)

    def close(self) -> None:
        """What was sent still goes out, if the other side takes it."""
        self._writer.close()

    async def _hear_opening(self, handshake: wire.Handshake) -> None:
        handshake.hear_greeting(await self._read(wire.GREETING_SIZE))
        handshake.hear_nonce(await self._read(wire.NONCE_SIZE))

    async def _start_tls(self, token: str, side: wire.Side) -> None:
        # The first one imports a library, which from a network file system can take seconds.
        session = await asyncio.to_thread(_new_session, token, side)
        self._writer.write(session.advance())
        while not session.is_established:
            await self._feed(session)
            self._writer.write(session.advance())
        self._session = session

    async def _feed(self, session: "Session") -> None:
        if not (received := await self._reader.read(_CHUNK)):
            raise ConnectionResetError("the connection was closed")
        session.feed(received)

    async def _read(self, size: int) -> bytes | bytearray:
        if self._session is None:
            try:
                return await self._reader.readexactly(size)
            except asyncio.IncompleteReadError:
                raise ConnectionResetError("the connection was closed") from None
        target = memoryview(buffer := bytearray(size))
        while target:
            if count := self._session.decrypt_into(target):
                target = target[count:]
            else:
                await self._feed(self._session)
        return buffer


def _new_session(token: str, side: wire.Side) -> "Session":
    from shoal.common.control.tls import Session  # A job on one machine does without.

    return Session(token, side)
