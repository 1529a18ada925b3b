"""Framing and authentication, the same on every connection of a job.

Each side proves that it knows the job's token by signing the other's nonce, so the token never
travels. Until then only fixed-size fields are read. After that, a frame is a length and a
MessagePack value, which is decoded to a declared type and never to code.
"""

import functools
import hmac
import secrets
import struct
from typing import Any, Literal

import msgspec

TOKEN_VARIABLE = "SHOAL_TOKEN"
NONCE_SIZE = 16
PROOF_SIZE = 32
HANDSHAKE_TIMEOUT = 10.0
CONTROL_LIMIT = 4 << 20
REFUSAL = bytes(PROOF_SIZE)
"""Sent in place of a proof, so that a client can tell a wrong token from a broken connection."""
LENGTH = struct.Struct("!Q")

Side = Literal["client", "server"]


class ProtocolError(ConnectionError):
    """The other side does not belong to this job, or sent something malformed."""


class TokenError(ProtocolError):
    """The other side is Shoal, with another token."""


def nonce() -> bytes:
    return secrets.token_bytes(NONCE_SIZE)


def proof(token: str, side: Side, challenge: bytes) -> bytes:
    return hmac.digest(token.encode(), side.encode() + challenge, "sha256")


def verify(token: str, side: Side, challenge: bytes, answer: bytes) -> None:
    if not hmac.compare_digest(proof(token, side, challenge), answer):
        raise ProtocolError(f"the {side} does not know this job's token")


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
