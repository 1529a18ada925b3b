"""A copy of some of the cluster's objects, kept current by a thread."""

import logging
import threading
import time
from collections.abc import Callable

from shoal.kubernetes.api import Api, ApiError
from shoal.kubernetes.names import Kind, Object

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 8.0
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
        complaint, pause = "", _FIRST_PAUSE
        while True:
            began, code = time.monotonic(), 0
            try:
                version = self._fill()
                while True:
                    version = self._watch(version)
            except ApiError as error:
                cause, code = str(error), error.code
            except Exception as error:  # Such as a line that a proxy has cut, or a failed login.
                cause = repr(error)
            if time.monotonic() - began > _LONGEST_PAUSE:
                complaint, pause = "", _FIRST_PAUSE
            if code == 404:  # Its kind is not installed, so there are none.
                self._objects, pause = {}, 2 * _FIRST_PAUSE
                self.is_filled.set()
            elif code != _GONE and cause != complaint:
                _log.warning("cannot watch %s: %s", self._kind.plural, cause)
            time.sleep(pause)
            complaint, pause = cause, min(2 * pause, _LONGEST_PAUSE)

    def _announce(self, item: Object) -> None:
        try:
            self._on_change(item)
        except Exception:  # One odd object must not hide the others.
            _log.exception("cannot take in %s %s", self._kind.name, item["metadata"].get("name"))

    def _fill(self) -> str:
        found, before = self._api.list(self._kind, self._namespace, **self._query), self._objects
        self._objects = {item["metadata"]["uid"]: item for item in found["items"]}
        self.is_filled.set()
        for item in (before | self._objects).values():
            self._announce(item)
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
            self._announce(item)
        return version
