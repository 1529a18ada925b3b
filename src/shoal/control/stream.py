"""A connection for code on an event loop."""

import asyncio
import contextlib
from typing import Any

from shoal.control import wire


class Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def dial(cls, address: tuple[str, int], token: str) -> "Stream":
        async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
            self = cls(*await asyncio.open_connection(*address))
            try:
                challenge = wire.nonce()
                self._writer.write(challenge)
                self._writer.write(wire.proof(token, "client", await self._read(wire.NONCE_SIZE)))
                wire.verify(token, "server", challenge, await self._read(wire.PROOF_SIZE))
            except BaseException:
                self._writer.close()
                raise
        return self

    async def admit(self, token: str) -> None:
        """The listening side of `dial`."""
        async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
            theirs, challenge = await self._read(wire.NONCE_SIZE), wire.nonce()
            self._writer.write(challenge)
            wire.verify(token, "client", challenge, await self._read(wire.PROOF_SIZE))
            self._writer.write(wire.proof(token, "server", theirs))

    @property
    def local_host(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    def send(self, message: object) -> None:
        """Never blocks or fails; a broken connection shows in `receive`."""
        if not self._writer.is_closing():
            self._writer.write(wire.frame(message))

    async def drain(self) -> None:
        with contextlib.suppress(OSError):
            await self._writer.drain()

    async def receive(self, kind: Any) -> Any:
        size = wire.body_size(await self._read(wire.LENGTH.size), wire.CONTROL_LIMIT)
        return wire.parse(await self._read(size), kind)

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(OSError):
            await self._writer.wait_closed()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None
