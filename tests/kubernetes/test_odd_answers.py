"""The official client, against an answer that the test cluster cannot be made to give."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shoal.kubernetes import names
from shoal.kubernetes.api import Api
from shoal.kubernetes.informer import Informer
from tests.harness import PATIENCE
from tests.kubernetes.kubeconfig import write_kubeconfig


class Answers(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if "watch=" in self.path:  # As a proxy leaves it.
            text = b'{"type": "ADDED", "obj\n'
        else:
            self.server.lists += 1
            pod = {"metadata": {"uid": f"listed {self.server.lists} times"}}
            text = json.dumps({"items": [pod], "metadata": {"resourceVersion": "1"}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Answers) as server:
        server.lists = 0
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path, cluster))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_watch_whose_line_is_cut_lists_again(server, caplog):
    seen = queue.SimpleQueue()

    def take(pod):
        seen.put(uid := pod["metadata"]["uid"])
        if uid == "listed 2 times":
            threading.Event().wait()  # Nothing else stops an informer.

    Informer(Api(), names.POD, "team", take)
    uids = [seen.get(timeout=PATIENCE) for _ in range(3)]
    assert (uids[-1], "cannot watch pods: JSONDecodeError" in caplog.text) == (
        "listed 2 times",
        True,
    )
