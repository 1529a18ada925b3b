"""What a handle does alike for an ElasticJob and an MPIJob."""

import time
from collections.abc import Callable
from typing import TypeVar

from shoal.client.handle import Handle
from shoal.errors import UsageError
from shoal.kubernetes.api import Api, ApiError
from shoal.kubernetes.names import KINDS, Object

T = TypeVar("T")

_TIME_TO_GO = 180.0


class ResourceJob(Handle):
    poll_interval = 0.5

    def __init__(self, api: Api, resource: Object) -> None:
        self._api, self._first_seen = api, resource
        self.name = resource["metadata"]["name"]

    def delete(self) -> None:
        self._api.delete(self._first_seen, propagationPolicy="Foreground")
        self._comes_true(lambda: self._look_up() is None, _TIME_TO_GO)

    def _resource(self) -> Object:
        if (resource := self._look_up()) is None:
            raise UsageError(f"job {self.name!r} was deleted")
        return resource

    def _look_up(self) -> Object | None:
        first = self._first_seen
        found = self._patiently(
            lambda: self._api.get(KINDS[first["apiVersion"], first["kind"]], self.name)
        )
        return found if found and found["metadata"]["uid"] == first["metadata"]["uid"] else None

    def _patiently(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return call()
            except (ApiError, ConnectionError) as error:
                if time.monotonic() > deadline or (
                    isinstance(error, ApiError) and not error.will_pass
                ):
                    raise
            time.sleep(2 * self.poll_interval)

    def _change(self, **spec: object) -> None:
        self._api.patch(self._first_seen, {"spec": spec})

    def _comes_true(self, condition: Callable[[], object], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(self.poll_interval)
        return True
