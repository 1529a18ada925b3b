"""The official client, against answers that the test cluster cannot be made to give."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shoal.errors import ShoalError
from shoal.kubernetes import names
from shoal.kubernetes.api import Api
from shoal.kubernetes.client.elastic_job import ElasticJob
from shoal.kubernetes.informer import Informer
from tests.harness import PATIENCE

JOB = {
    "apiVersion": "shoal.dev/v1",
    "kind": "ElasticJob",
    "metadata": {"name": "run-403", "namespace": "team-403", "uid": "1"},
}
MESSAGES = {
    403: 'pods "run-403-launcher" is forbidden: User "ada" cannot get resource "pods/portforward"',
    404: 'pods "run-403-launcher" not found',
}


class Answers(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        code, body = 200, {"data": {names.TOKEN_KEY: "eA=="}} if "/secrets/" in self.path else JOB
        if "/portforward" in self.path:
            code = self.server.refusal
            body = {"kind": "Status", "status": "Failure", "message": MESSAGES[code], "code": code}
        if "/pods?" in self.path or self.path.endswith("/pods"):
            self.server.lists += "watch" not in self.path
            pod = {"metadata": {"uid": f"listed {self.server.lists} times"}}
            body = {"items": [pod], "metadata": {"resourceVersion": "1"}}
        text = json.dumps(body).encode()
        if "watch=" in self.path:  # As a proxy leaves it.
            text = b'{"type": "ADDED", "obj\n'
        self.send_response(code)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Answers) as server:
        server.lists = 0
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "namespace": "team-403"}}],
            "current-context": "a",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("code", "kind", "complaint"),
    [
        (403, ShoalError, "does not let you forward"),
        (404, ConnectionError, "cannot reach the launcher of run-403"),
    ],
)
def test_a_refusal_is_known_by_its_code_and_not_by_a_name(server, code, kind, complaint):
    server.refusal = code
    with pytest.raises(kind, match=complaint):
        ElasticJob(Api(), JOB)._dial()


def test_a_watch_whose_line_is_cut_lists_again(server, caplog):
    seen = queue.SimpleQueue()

    def take(pod):
        seen.put(uid := pod["metadata"]["uid"])
        if uid == "listed 2 times":
            threading.Event().wait()  # Nothing else stops an informer.

    Informer(Api(), names.POD, "team-403", take)
    uids = [seen.get(timeout=PATIENCE) for _ in range(3)]
    assert (uids[-1], "cannot watch pods: JSONDecodeError" in caplog.text) == (
        "listed 2 times",
        True,
    )
