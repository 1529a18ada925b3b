"""TLS 1.3 between the hosts of a job, with certificates that follow from its token.

The token yields the key of the job's own certificate authority. Each process makes a key for
itself, signs it with that one, and trusts no other authority. So whatever hands a process the
token gives it the keys too, and no key is stored or sent.
"""

import datetime
import functools
import hmac
import os
import ssl
import threading

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shoal.common.control.wire import ProtocolError, Side
from shoal.common.linux import create_memfd

_RECORD_SIZE = 1 << 14
_AUTHORITY = "Shoal job"
# The token's life is the job's, and so no host's clock can be wrong for a certificate.
_VALIDITY = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)


class Session:
    """One end of a connection, without its socket. One thread may send while another receives,
    which an `ssl.SSLSocket` does not allow."""

    def __init__(self, token: str, side: Side) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(token, side).wrap_bio(
            self._incoming, self._outgoing, server_side=side == "server"
        )
        self._lock = threading.Lock()
        self.is_established = False

    @property
    def has_unread(self) -> bool:
        """It holds bytes that have left the socket, which polling that does not show."""
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def advance(self) -> bytes:
        """Takes the handshake as far as what was fed allows, and returns what to send."""
        try:
            self._tls.do_handshake()
            self.is_established = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise _failure(error) from error
        return self._outgoing.read()

    def feed(self, received: bytes | memoryview) -> None:
        with self._lock:
            self._incoming.write(received)

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        rest = memoryview(data)
        with self._lock:
            try:
                while rest:
                    rest = rest[self._tls.write(rest) :]
            except ssl.SSLError as error:
                raise _failure(error) from error
            return self._outgoing.read()

    def decrypt_into(self, target: memoryview) -> int:
        """Returns how much it filled, which is 0 if it needs to be fed."""
        with self._lock:
            try:
                count: int = self._tls.read(min(len(target), _RECORD_SIZE), target)  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                return 0
            except ssl.SSLError as error:
                raise _failure(error) from error
        if count == 0:
            raise ConnectionResetError("the connection was closed")
        return count


def _failure(error: ssl.SSLError) -> ProtocolError:
    return ProtocolError(f"TLS failed: {(error.reason or str(error)).replace('_', ' ').lower()}")


@functools.lru_cache(maxsize=64)
def _context(token: str, side: Side) -> ssl.SSLContext:
    is_server = side == "server"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # A peer is whoever belongs to the job, wherever it runs.
    context.verify_mode = ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0
    authority, own = _certify(token)
    context.load_verify_locations(cadata=authority.decode())
    # The ssl module takes a key only from a file, and this one is on no disk.
    with os.fdopen(create_memfd("shoal-key"), "wb", buffering=0) as file:
        file.write(own)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _certify(token: str) -> tuple[bytes, bytes]:
    """The authority's certificate, and a new key with its own, as PEM."""
    # 31 bytes are always less than the order of the curve.
    secret = int.from_bytes(hmac.digest(token.encode(), b"certificate authority", "sha256")[:31])
    authority = ec.derive_private_key(secret + 1, ec.SECP256R1())
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM

    def certificate(subject: str, holder: ec.EllipticCurvePrivateKey) -> bytes:
        names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in (_AUTHORITY, subject)]
        draft = x509.CertificateBuilder(
            names[0], names[1], holder.public_key(), x509.random_serial_number(), *_VALIDITY
        )
        role = x509.BasicConstraints(ca=holder is authority, path_length=None)
        signed = draft.add_extension(role, critical=True).sign(authority, hashes.SHA256())
        return signed.public_bytes(pem)

    own = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate(_AUTHORITY, authority), own + certificate("Shoal process", key)
