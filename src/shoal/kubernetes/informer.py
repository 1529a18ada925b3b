"""A copy of some of the cluster's objects, kept current by a thread."""

import logging
import threading
import time
from collections.abc import Callable

from shoal.kubernetes.api import Api, ApiError
from shoal.kubernetes.names import Kind, Object

_RETRY = 2.0
_GONE = 410
_log = logging.getLogger(__name__)


class Informer:
    def __init__(
        self,
        api: Api,
        kind: Kind,
        namespace: str | None,
        on_change: Callable[[Object], None],
        **query: str,
    ) -> None:
        self._api, self._kind, self._namespace, self._query = api, kind, namespace, query
        self._on_change = on_change
        self._objects: dict[str, Object] = {}
        self.is_filled = threading.Event()
        threading.Thread(target=self._follow, name=kind.plural, daemon=True).start()

    def all(self) -> list[Object]:
        return list(self._objects.values())

    def _follow(self) -> None:
        complaint = ""
        while True:
            try:
                version, complaint = self._fill(), ""
                while True:
                    version = self._watch(version)
            except ApiError as error:
                if error.code == 404:  # Its kind is not installed, so there are none.
                    self._objects = {}
                    self.is_filled.set()
                elif error.code != _GONE and str(error) != complaint:
                    _log.warning("cannot watch %s: %s", self._kind.plural, error)
                complaint = str(error)
                time.sleep(_RETRY)

    def _fill(self) -> str:
        found, before = self._api.list(self._kind, self._namespace, **self._query), self._objects
        self._objects = {item["metadata"]["uid"]: item for item in found["items"]}
        self.is_filled.set()
        for item in (before | self._objects).values():
            self._on_change(item)
        return str(found["metadata"]["resourceVersion"])

    def _watch(self, version: str) -> str:
        query = self._query | {"resource_version": version}
        for event in self._api.watch(self._kind, self._namespace, **query):
            item = event["object"]
            version = item["metadata"]["resourceVersion"]
            if event["type"] == "BOOKMARK":
                continue
            self._objects[item["metadata"]["uid"]] = item
            if event["type"] == "DELETED":
                del self._objects[item["metadata"]["uid"]]
            self._on_change(item)
        return version
