"""The routes, and who may use them.

The token goes in a header and never in a cookie, so a browser adds it to no other origin's request.
"""

import contextlib
import hmac
import re
import secrets
import shutil
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from urllib.parse import parse_qsl, urlsplit

import msgspec

from shoal.cli.ui import prometheus
from shoal.cli.ui.actions import Actions, ReplacedError
from shoal.common.job.store import home
from shoal.common.network import LOOPBACK
from shoal.errors import NoSuchJobError, ShoalError, UsageError

_PAGE = resources.files(__package__) / "page"
ROUTES = {
    "page": ("GET", rf"/(|{'|'.join(re.escape(file.name) for file in _PAGE.iterdir())})"),
    "download": ("GET", r"/downloads/(\w+)"),
    "metrics": ("GET", r"/metrics"),
    "jobs": ("GET", r"/api/jobs"),
    "look": ("GET", r"/api/jobs/([\w.-]+)/(status|history|logs|metrics|checkpoints|files)"),
    "act": ("POST", r"/api/jobs/([\w.-]+)/(scale|suspend|resume|download|delete)"),
}
_TYPES = {"html": "text/html", "svg": "image/svg+xml", "js": "text/javascript", "css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, actions: Actions) -> None:
        self.actions, self.token = actions, _users_token()
        super().__init__((LOOPBACK, port), _Handler)

    @property
    def link(self) -> str:
        """A browser sends no fragment, so the token stays out of logs."""
        return f"http://{LOOPBACK}:{self.server_port}/#token={self.token}"


def _users_token() -> str:
    """It is kept, for Prometheus to read."""
    path = home() / "ui-token"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.chmod(0o600)
    if not (token := path.read_text().strip()):
        path.write_text(token := secrets.token_hex(24))
    return token


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError):  # The page has been closed.
            self._answer()

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass

    def _answer(self) -> None:
        url, host = urlsplit(self.path), self.headers.get("Host", "")
        # Another name for this address would be another origin's, which has rebound its DNS.
        if not _OWN_HOST.fullmatch(host) or self.headers.get("Origin") not in (
            None,
            f"http://{host}",
        ):
            self._refuse(
                HTTPStatus.FORBIDDEN, "this is for its own page, at 127.0.0.1 or localhost"
            )
            return
        for route, (method, pattern) in ROUTES.items():
            if method == self.command and (found := re.fullmatch(pattern, url.path)):
                self._route(route, found.groups(), dict(parse_qsl(url.query)))
                return
        self._refuse(HTTPStatus.NOT_FOUND, "there is nothing here")

    def _route(self, route: str, parts: tuple[str, ...], query: dict[str, str]) -> None:
        actions, given = self.server.actions, self.headers.get("Authorization", "").encode()
        try:
            if route == "page":
                file = _PAGE / (parts[0] or "index.html")
                self._send(file.read_bytes(), _TYPES[file.name.rpartition(".")[2]])
            elif route == "download":
                self._send_archive(parts[0])
            elif not hmac.compare_digest(given, f"Bearer {self.server.token}".encode()):
                self._refuse(HTTPStatus.UNAUTHORIZED, "open the link that `shoal ui` printed")
            elif route == "metrics":
                self._send(
                    prometheus.exposition(actions.statuses()[0]), "text/plain; version=0.0.4"
                )
            else:
                call = actions.look if route == "look" else actions.act
                answer = actions.jobs() if route == "jobs" else call(parts[0], parts[1], query)
                self._send(msgspec.json.encode(answer), "application/json")
        except NoSuchJobError as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))
        except ReplacedError as error:
            self._refuse(HTTPStatus.GONE, str(error))
        except UsageError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (ShoalError, OSError) as error:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def _send_archive(self, ticket: str) -> None:
        if (path := self.server.actions.redeem(ticket)) is None:
            self._refuse(HTTPStatus.NOT_FOUND, "that download is over; ask for it again")
            return
        with path.open("rb") as file:
            disposition = {"Content-Disposition": f'attachment; filename="{path.name}"'}
            self._begin(HTTPStatus.OK, "application/zip", path.stat().st_size, disposition)
            shutil.rmtree(path.parent)
            shutil.copyfileobj(file, self.wfile)

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(msgspec.json.encode({"error": reason}), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(status, f"{kind}; charset=utf-8", len(body), {})
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, kind: str, size: int, more: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (
            _HEADERS | {"Content-Type": kind, "Content-Length": str(size)} | more
        ).items():
            self.send_header(name, value)
        self.end_headers()
