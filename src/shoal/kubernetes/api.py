"""The API server, in plain dicts and Shoal's errors."""

import contextlib
import functools
import json
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, UsageError, missing_extra
from shoal.kubernetes.names import KINDS, POD, Kind, Object

try:
    import urllib3
    from kubernetes import client, config, dynamic
    from kubernetes.stream import ws_client
except ImportError as error:
    raise missing_extra("kubernetes", "Kubernetes") from error

_TIMEOUT = 5, 30
_WATCH_SECONDS = 300
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class ApiError(ShoalError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
        """HTTP's, or 0 if there was no answer."""

    @property
    def will_pass(self) -> bool:
        return self.code in (0, 429) or self.code >= 500


class Api:
    """Safe to share among threads."""

    def __init__(self, context: str | None = None, namespace: str | None = None) -> None:
        settings = client.Configuration()
        self.context, usual = _load(settings, context)
        self.namespace = namespace or usual
        settings.retries = False
        self._client = client.ApiClient(settings)
        self._raw = dynamic.DynamicClient(self._client, discoverer=lambda *_: None)

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Object | None:
        with ignoring(404):
            return self._json("GET", _path(kind, namespace or self.namespace, name))
        return None

    def list(self, kind: Kind, namespace: str | None, **query: Any) -> Object:
        """With no namespace, in all. A list's items come without their kind, so that is added."""
        found = self._json("GET", _path(kind, namespace), **query)
        found["items"] = [kind.make({}) | item for item in found["items"]]
        return found

    def watch(self, kind: Kind, namespace: str | None, **query: object) -> Iterator[Object]:
        """Ends by itself after some minutes."""
        query |= {"watch": True, "timeout_seconds": _WATCH_SECONDS, "allow_watch_bookmarks": True}
        lines = self._lines(_path(kind, namespace), _WATCH_SECONDS + _TIMEOUT[1], **query)
        for event in map(json.loads, lines):
            if event["type"] == "ERROR":
                raise ApiError(event["object"]["code"], event["object"]["message"])
            yield event

    def create(self, body: Object, **query: object) -> Object:
        return self._json("POST", self._collection_of(body), body, **query)

    def apply(self, body: Object) -> Object:
        """Create or update, as `kubectl apply --server-side` does."""
        return self._json(
            "PATCH",
            f"{self._collection_of(body)}/{body['metadata']['name']}",
            body,
            content_type="application/apply-patch+yaml",
            field_manager="shoal",
            force_conflicts=True,
        )

    def patch(self, target: Object, changes: Object, subresource: str = "") -> Object:
        """It fails if `target` has been replaced by another of its name."""
        path = f"{self._collection_of(target)}/{target['metadata']['name']}/{subresource}"
        if uid := target["metadata"].get("uid"):
            changes = changes | {"metadata": changes.get("metadata", {}) | {"uid": uid}}
        merge = "application/merge-patch+json"
        return self._json("PATCH", path.rstrip("/"), changes, content_type=merge)

    def delete(self, target: Object, **options: object) -> None:
        path = f"{self._collection_of(target)}/{target['metadata']['name']}"
        body = {"preconditions": {"uid": target["metadata"]["uid"]}, **options}
        with ignoring(404, 409):
            self._json("DELETE", path, body)

    def resources(self, api_version: str) -> "tuple[Object, ...]":
        """What the server offers in that version. Anybody may ask."""
        with ignoring(404):
            return tuple(self._json("GET", _root(api_version))["resources"])
        return ()

    def pod_log(self, pod: Object, container: str, **query: object) -> Iterator[bytes]:
        path = f"{self._collection_of(pod)}/{pod['metadata']['name']}/log"
        chosen = [("container", container), *query.items()]
        return self._lines(path, _TIMEOUT[1], query_params=chosen)

    def tunnel(self, pod: str, port: int) -> socket.socket:
        """To a port of a pod, as `kubectl port-forward` makes one."""
        _hush_broken_tunnels()
        path = f"{_path(POD, self.namespace, pod)}/portforward"
        with self._translated():
            # Not through CoreV1Api, which takes over a second to import.
            method, url, headers, *_ = self._client.param_serialize(
                "GET", path, query_params=[("ports", str(port))], auth_settings=["BearerToken"]
            )
            settings = self._client.configuration
            forwarded = ws_client.portforward_call(settings, method, url, headers=headers)
        return socket.socket(fileno=forwarded.socket(port).dup().detach())

    def _collection_of(self, body: Object) -> str:
        version, name = body["apiVersion"], body["kind"]
        namespace = body["metadata"].get("namespace") or self.namespace
        if kind := KINDS.get((version, name)):
            return _path(kind, namespace)
        for known in self.resources(version):
            if known["kind"] == name and "/" not in known["name"]:
                kind = Kind(version, name, known["name"])
                return _path(kind, namespace if known["namespaced"] else None)
        raise ApiError(404, f"the cluster knows no {name} in {version}")

    def _json(self, method: str, path: str, body: Object | None = None, **query: Any) -> Object:
        with self._translated():
            answer: Object = json.loads(self._send(method, path, body, _TIMEOUT[1], query).data)
            return answer

    def _lines(self, path: str, patience: float, **query: object) -> Iterator[bytes]:
        with (
            self._translated(),
            contextlib.closing(self._send("GET", path, None, patience, query)) as response,
        ):
            yield from response

    def _send(self, method: str, path: str, body: object, patience: float, query: Object) -> Any:
        timeout = _TIMEOUT[0], patience
        return self._raw.request(
            method, path, body, serialize=False, _request_timeout=timeout, **query
        )

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except client.ApiException as error:
            message = str(error.reason).partition(" -+-+- ")[0]
            with contextlib.suppress(ValueError, TypeError, KeyError):
                message = json.loads(error.body or "")["message"]
            # The library keeps no status for a tunnel that was refused.
            code = error.status or getattr(error.__context__, "status_code", 0)
            raise ApiError(code, f"Kubernetes: {message}") from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = error.__cause__ or error
            where = self._client.configuration.host
            raise ApiError(0, f"cannot reach Kubernetes at {where}: {cause}") from error


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


@functools.cache
def _hush_broken_tunnels() -> None:
    """The library's thread dies loudly when its pod does. The tunnel's user learns of it anyway."""
    usual = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not (failure.thread and failure.thread.name.startswith("Kubernetes port forward")):
            usual(failure)

    threading.excepthook = hook


def _load(settings: client.Configuration, context: str | None) -> tuple[str | None, str]:
    """Returns the context, and its namespace. In a pod with no kubeconfig, the pod's own."""
    files = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    has_files = any(Path(file).expanduser().is_file() for file in files.split(os.pathsep))
    try:
        if not has_files and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            return None, (_ACCOUNT / "namespace").read_text()
        if not has_files:
            raise UsageError(f"there is no kubeconfig at {files}; set KUBECONFIG")
        config.load_kube_config(files, context, settings)
        contexts, current = config.list_kube_config_contexts(files)
    except UsageError:
        raise
    except Exception as error:  # Those of YAML, and of each way to log in.
        raise UsageError(f"cannot use the kubeconfig {files}: {error}") from error
    chosen = next((known for known in contexts if known["name"] == context), current)
    return chosen["name"], chosen["context"].get("namespace") or "default"


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _path(kind: Kind, namespace: str | None, name: str = "") -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{_root(kind.api_version)}{scope}/{kind.plural}/{name}".rstrip("/")
