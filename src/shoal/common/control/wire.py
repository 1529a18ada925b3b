"""Framing and authentication, the same on every connection of a job.

Each side greets the other, and proves that it knows the job's token by signing both greetings, so
the token never travels. Until then only fixed-size fields are read, and a stranger gets nothing
that was made from the token. Between hosts, TLS then begins. After that, a frame is a length and a
MessagePack value, which is decoded to a declared type and never to code.
"""

import functools
import hmac
import secrets
import struct
from typing import Any, Literal

import msgspec

TOKEN_VARIABLE = "SHOAL_TOKEN"
GREETING_SIZE = 16
NONCE_SIZE = 16
PROOF_SIZE = 32
HANDSHAKE_TIMEOUT = 10.0
CONTROL_LIMIT = 4 << 20
REFUSAL = bytes(PROOF_SIZE)
"""Sent in place of a proof, so that a client can tell a wrong token from a broken connection."""
LENGTH = struct.Struct("!Q")

Side = Literal["client", "server"]

_GREETINGS = {False: b"shoal 2, on host", True: b"shoal 2, use TLS"}


class ProtocolError(ConnectionError):
    """The other side does not belong to this job, or sent something malformed."""


class TokenError(ProtocolError):
    """The other side is Shoal, with another token."""


class Handshake:
    """One side's. Either side can insist on TLS, since a proxy may look local to the other."""

    def __init__(self, token: str, side: Side, *, crosses_hosts: bool) -> None:
        self._token, self._side = token, side
        self.needs_tls = crosses_hosts
        self.opening = _GREETINGS[crosses_hosts] + secrets.token_bytes(NONCE_SIZE)
        self._theirs = b""

    def hear_greeting(self, greeting: bytes | bytearray) -> None:
        if greeting not in _GREETINGS.values():
            raise ProtocolError("the other side is not Shoal, or is another version of it")
        self.needs_tls |= greeting == _GREETINGS[True]
        self._theirs = bytes(greeting)

    def hear_nonce(self, nonce: bytes | bytearray) -> None:
        self._theirs += nonce

    def proof(self) -> bytes:
        return self._sign(self._side, self.opening + self._theirs)

    def verify(self, answer: bytes | bytearray) -> None:
        other: Side = "server" if self._side == "client" else "client"
        if answer == REFUSAL:
            raise TokenError("the token was refused")
        if not hmac.compare_digest(self._sign(other, self._theirs + self.opening), answer):
            raise ProtocolError(f"the {other} does not know this job's token")

    def _sign(self, side: Side, openings: bytes) -> bytes:
        return hmac.digest(self._token.encode(), side.encode() + openings, "sha256")


def frame(message: object) -> bytearray:
    buffer = bytearray(LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


def body_size(header: bytes | bytearray, limit: int) -> int:
    size: int = LENGTH.unpack(header)[0]
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes is over the limit of {limit}")
    return size


def parse(body: bytes | bytearray | msgspec.Raw, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from error


@functools.cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)
