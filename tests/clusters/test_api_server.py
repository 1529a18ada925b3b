"""The official client, against a real API server's refusals and a proxy that dies."""

import contextlib
import json
import subprocess
import sys

from tests.clusters.kubernetes import wait_until
from tests.clusters.test_kubernetes import IDLE
from tests.harness import running
from tests.kubernetes.kubeconfig import write_kubeconfig

DIAL = """import sys
from shoal.kubernetes import names
from shoal.kubernetes.api import Api
from shoal.kubernetes.client.elastic_job import ElasticJob
api = Api(namespace=sys.argv[1])
ElasticJob(api, api.get(names.ELASTIC_JOB, "run-403"))._dial()"""
FOLLOW = """import sys, threading
from shoal.kubernetes import names
from shoal.kubernetes.api import Api
from shoal.kubernetes.informer import Informer
Informer(Api(), names.CONFIG_MAP, sys.argv[1], lambda item: print("saw", item["metadata"]["name"]))
threading.Event().wait()"""
PROXY_PORT = 8001
"""In the cluster's own network, where nothing else listens on it."""


def environment_with(space, cluster, user=None):
    return "env", f"KUBECONFIG={write_kubeconfig(space.folder, cluster, user)}"


def test_a_refusal_is_known_by_its_code_and_not_by_a_name(space):
    space.kubectl("create", "serviceaccount", "reader")
    space.kubectl("create", "role", "reader", "--verb=get", "--resource=elasticjobs,pods,secrets")
    account = f"--serviceaccount={space.name}:reader"
    space.kubectl("create", "rolebinding", "reader", "--role=reader", account)
    token = space.kubectl("create", "token", "reader").stdout.strip()
    (known,) = json.loads(space.kubectl("config", "view", "-o", "json").stdout)["clusters"]
    as_reader = environment_with(space, known["cluster"], {"token": token})
    space.submit(*IDLE, name="run-403")
    space.wait_for_workers(1, "run-403")

    refused = space.run(*as_reader, sys.executable, "-m", "shoal", "logs", "run-403", status=1)
    assert "does not let you forward" in refused.stderr

    with space.cluster.no_operator():
        space.delete_pods("run-403-launcher")
        missing = space.run(sys.executable, "-c", DIAL, space.name, status=1).stderr
    assert "ConnectionError: cannot reach the launcher of run-403" in missing


@contextlib.contextmanager
def proxy(space):
    command = space.cluster.command("kubectl", "proxy", f"--port={PROXY_PORT}")
    with running(command, env=space.env, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Starting to serve")
        yield process


def test_a_watch_whose_proxy_dies_misses_nothing(space):
    output = space.folder / "output"
    through_proxy = environment_with(space, {"server": f"http://127.0.0.1:{PROXY_PORT}"})
    follow = *through_proxy, "no_proxy=127.0.0.1", sys.executable, "-u", "-c", FOLLOW, space.name

    def wait_for(text):
        wait_until(lambda: text in output.read_text(), repr(text))

    with (
        output.open("w") as file,
        proxy(space) as first,
        running(space.cluster.command(*follow), env=space.env, stdout=file, stderr=file),
    ):
        wait_for("saw kube-root-ca.crt")
        space.kubectl("create", "configmap", "before")
        wait_for("saw before")
        first.kill()
        first.wait()
        wait_for("cannot watch configmaps")
        space.kubectl("create", "configmap", "meanwhile")
        with proxy(space):
            wait_for("saw meanwhile")
            space.kubectl("create", "configmap", "after")
            wait_for("saw after")
