"""A job's lease as one key in etcd, changed only by compare-and-swap."""

import contextlib
from collections.abc import Iterator

import msgspec

from shoal.common.job.spec import Rendezvous
from shoal.common.job.term import Term
from shoal.common.network import format_address
from shoal.errors import missing_extra

try:
    import etcd3gw
    import etcd3gw.exceptions
except ImportError as error:
    raise missing_extra("etcd", "a rendezvous through etcd") from error

_TIMEOUT = 2.0
_KEPT_AFTER_THE_END = 3600


class EtcdLease:
    def __init__(self, rendezvous: Rendezvous) -> None:
        assert rendezvous.etcd is not None
        etcd, self._endpoint = rendezvous.etcd, rendezvous.endpoint
        self._client = etcd3gw.Etcd3Client(
            *self._endpoint, etcd.protocol, etcd.ca_cert, etcd.key, etcd.cert, _TIMEOUT, "/v3/"
        )
        self._client.session.trust_env = False  # A proxy for the web does not reach the cluster.
        self._key = f"{etcd.prefix.rstrip('/')}/{rendezvous.id}"

    def read(self) -> Term | None:
        return self._read()[1]

    def claim(self, term: Term) -> bool:
        return self._swap(term, term.number - 1)

    def renew(self, term: Term) -> bool:
        if not term.ended:
            return self._swap(term, term.number)
        # Nodes that were cut off may still ask how the job ended. After that the key may go.
        current = self.read()
        if current is None or current.number != term.number:
            return False
        with self._as_os_error():
            expiry = self._client.lease(_KEPT_AFTER_THE_END)
            return self._client.put(self._key, msgspec.json.encode(term), expiry)

    def _swap(self, term: Term, expected: int) -> bool:
        value = msgspec.json.encode(term)
        while True:
            stored, current = self._read()
            if current and current.number != expected:
                return False
            with self._as_os_error():
                if stored is None:
                    if self._client.create(self._key, value):
                        return True
                elif self._client.replace(self._key, stored, value):
                    return True

    def _read(self) -> tuple[bytes | None, Term | None]:
        with self._as_os_error():
            for stored in self._client.get(self._key):
                return stored, msgspec.json.decode(stored, type=Term)
        return None, None

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except etcd3gw.exceptions.Etcd3Exception as error:
            where = f"etcd at {format_address(self._endpoint)}"
            raise ConnectionError(f"{where} does not answer its v3 API") from error
        except msgspec.DecodeError as error:
            raise ConnectionError(f"etcd holds something else at {self._key}") from error
