"""A connection for code on an event loop."""

import asyncio
import socket
from typing import Any

from shoal.common.control import wire
from shoal.common.network import Address, is_loopback

_CONNECT_TIMEOUT = 2.5
"""Callers try again, which is quicker than the kernel's ever longer waits."""


class Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def dial(cls, address: Address, token: str) -> "Stream":
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            self = cls(*await asyncio.open_connection(*address, family=socket.AF_INET))
        try:
            async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
                challenge = wire.nonce()
                self._writer.write(challenge)
                self._writer.write(wire.proof(token, "client", await self._read(wire.NONCE_SIZE)))
                answer = await self._read(wire.PROOF_SIZE)
            if answer == wire.REFUSAL:
                raise wire.TokenError("the token was refused")
            wire.verify(token, "server", challenge, answer)
        except BaseException as error:
            self._writer.close()
            if isinstance(error, OSError) and not isinstance(error, wire.TokenError):
                raise wire.ProtocolError("what listens there does not answer as Shoal") from error
            raise
        return self

    async def admit(self, token: str) -> None:
        """The listening side of `dial`."""
        async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
            theirs, challenge = await self._read(wire.NONCE_SIZE), wire.nonce()
            self._writer.write(challenge)
            try:
                wire.verify(token, "client", challenge, await self._read(wire.PROOF_SIZE))
            except wire.ProtocolError:
                self._writer.write(wire.REFUSAL)
                raise
            self._writer.write(wire.proof(token, "server", theirs))

    @property
    def local_host(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    @property
    def crosses_hosts(self) -> bool:
        peer = self._writer.get_extra_info("peername")
        return not is_loopback(self.local_host) and bool(peer) and peer[0] != self.local_host

    @property
    def unsent(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    @property
    def is_over(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: object) -> None:
        """Never blocks or fails; a broken connection shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(wire.frame(message))

    async def receive(self, kind: Any) -> Any:
        size = wire.body_size(await self._read(wire.LENGTH.size), wire.CONTROL_LIMIT)
        return wire.parse(await self._read(size), kind)

    def close(self) -> None:
        """What was sent still goes out, if the other side takes it."""
        self._writer.close()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None
