"""A cluster with the operator in a pod, and a user's namespace in it."""

import compileall
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tests import forks, harness
from tests.harness import PATIENCE

ROOT = Path(__file__).parents[2]
SHOAL_IMAGE, PLAIN_IMAGE, BUSYBOX = (
    f"testbed.invalid/{name}:1" for name in ("shoal", "host", "busybox")
)
OPERATOR = "-n", "shoal-system", "deploy/shoal-operator"
_SCRIPT = Path(__file__).with_name("kubernetes-testbed.sh")
_BIN = Path(sys.executable).parent
_IS_DEFAULT = "storageclass.kubernetes.io/is-default-class"
_VOLUMES = 60
"""Each job uses one up."""
_CLIENT = (
    *(f"kubernetes.{name}" for name in ("config", "dynamic", "client.api_client")),
    *(f"shoal.kubernetes.{name}" for name in ("client.jobs", "fileserver.filesystem")),
)
"""Shoal's commands are forked from a process in the cluster's network that has imported these."""


def wait_until(condition, what="a condition"):
    """Each look starts a process, and would otherwise take a core from the pods."""
    return harness.wait_until(condition, what, rest=0.4)


def _run(command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def _storage():
    """A default class, whose volumes are made beforehand: folders that only root can write."""
    default = {"name": "standard", "annotations": {_IS_DEFAULT: "true"}}
    items = [
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": default}
        | {"provisioner": "kubernetes.io/no-provisioner"}
    ]
    for number in range(_VOLUMES):
        spec = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["hostPath"] = {"path": f"/var/lib/volumes/{number}", "type": "DirectoryOrCreate"}
        items.append(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"v{number}"}}
            | {"spec": spec | {"storageClassName": "standard"}}
        )
    return {"apiVersion": "v1", "kind": "List", "items": items}


class Cluster:
    """Each test process has its own, since some tests take the operator away. It begins with
    one node."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        programs = (ROOT / ".tools/kubernetes").resolve()
        for path in (programs / "conda", programs / "deb", *programs.glob("installed-*")):
            (self.folder / path.name).symlink_to(path)
        compileall.compile_dir(ROOT / "src", quiet=1)  # Pods cannot write there.
        shared = ROOT, Path(sys.prefix).resolve(), sys.base_prefix
        self._testbed("up", *shared)
        with contextlib.ExitStack() as stack:
            stack.callback(self._testbed, "down")
            self.forks = stack.enter_context(forks.serving(*_CLIENT, under=self.command()))
            self.env = os.environ | {"KUBECONFIG": str(self.folder / "cluster-state/kubeconfig")}
            self.install()
            self._stop = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self._stop()

    def _testbed(self, action, *words):
        # A lab takes all that runs in its folder, or with its SHOAL_HOME, for its own jobs'.
        env = os.environ | {"SHOAL_BIN": str(_BIN), "SHOAL_HOME": ""}
        subprocess.run([_SCRIPT, action, self.folder, *words], check=True, env=env, cwd="/")

    def add_node(self, name):
        self._testbed("add", name.removeprefix("node"))

    def lose_node(self, name):
        self._testbed("lose", name.removeprefix("node"))

    def install(self):
        manifests = self.run(_BIN / "shoal", "operator", "manifests", f"--image={SHOAL_IMAGE}")
        self.run("kubectl", "apply", "-f", "-", input=manifests.stdout)
        self.run("kubectl", "create", "-f", "-", input=json.dumps(_storage()))
        self.run("kubectl", "wait", "crd", "--all", "--for=condition=Established")

    @contextlib.contextmanager
    def no_operator(self):
        self.run("kubectl", "scale", *OPERATOR, "--replicas=0")
        try:
            self.run("kubectl", "wait", "-n", "shoal-system", "pods", "--all", "--for=delete")
            yield
        finally:
            self.run("kubectl", "scale", *OPERATOR, "--replicas=1")
            self.run("kubectl", "rollout", "status", *OPERATOR)

    @contextlib.contextmanager
    def no_default_storage_class(self):
        annotate = "kubectl", "annotate", "--overwrite", "storageclass/standard"
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "a"}}
        claim["spec"] = {"accessModes": ["ReadWriteOnce"]}
        claim["spec"]["resources"] = {"requests": {"storage": 1}}

        def a_claim_gets_it():
            trial = "kubectl", "create", "--dry-run=server", "-o", "json", "-f", "-"
            return "standard" in self.run(*trial, input=json.dumps(claim)).stdout

        self.run(*annotate, f"{_IS_DEFAULT}=false")
        try:
            wait_until(lambda: not a_claim_gets_it(), "the default class to go")
            yield
        finally:
            self.run(*annotate, f"{_IS_DEFAULT}=true")
            wait_until(a_claim_gets_it, "the default class")

    def command(self, *words):
        return [_SCRIPT, "run", self.folder, *map(str, words)]

    def run(self, *words, **options):
        return _run(self.command(*words), **options)


class Namespace:
    """Kubernetes is this user's configured default."""

    def __init__(self, cluster, name, folder):
        self.cluster, self.name, self.folder = cluster, name, folder
        cluster.run("kubectl", "create", "namespace", name)
        (folder / "cluster-home").mkdir()
        (folder / "cluster-home/config.yaml").write_text(f"on: kubernetes\nnamespace: {name}\n")
        self.env = cluster.env | {"SHOAL_HOME": str(folder / "cluster-home")}
        wait_until(lambda: self.objects("serviceaccounts"), "the default account")

    def run(self, *words, **options):
        return self.cluster.run(*words, cwd=self.folder, env=self.env, **options)

    def shoal(self, *words, **options):
        command = forks.command_at(self.cluster.forks, "shoal", *map(str, words))
        return _run(command, cwd=self.folder, env=self.env, **options)

    def kubectl(self, *words, **options):
        return self.run("kubectl", f"--namespace={self.name}", *words, **options)

    def apply(self, *bodies):
        self.kubectl("apply", "-f", "-", input="\n---\n".join(map(json.dumps, bodies)))

    def objects(self, kinds, *more):
        items = json.loads(self.kubectl("get", kinds, *more, "-o", "json").stdout)["items"]
        return {item["metadata"]["name"]: item for item in items}

    def delete_pods(self, *names):
        """Kubectl's own wait can take a successor of the same name for the pod, and never end."""
        uids = {self.objects("pods")[name]["metadata"]["uid"] for name in names}
        self.kubectl("delete", "pods", *names, "--wait=false")
        wait_until(
            lambda: uids.isdisjoint(p["metadata"]["uid"] for p in self.objects("pods").values()),
            "the pods to go",
        )

    def submit(self, *arguments, name="job"):
        # A busy test machine must not pass for a frozen worker.
        usual = f"--name={name}", f"--image={SHOAL_IMAGE}", "--liveness-timeout=20s"
        return self.shoal("submit", *usual, *arguments)

    def status(self, name="job"):
        return json.loads(self.shoal("get", name, "-o", "json").stdout)

    def log(self, name="job"):
        return self.shoal("logs", name).stdout

    def wait_for(self, condition, name="job"):
        """`condition` gets the job's status."""
        return wait_until(lambda: condition(self.status(name)), "the job's status")

    def wait_for_workers(self, count, name="job", without=()):
        def running(status):
            assert status["status"] not in ("FAILED", "SUCCEEDED"), status
            workers = [i for i in status["instances"] if i["role"] == "worker"]
            found = [i["name"] for i in workers if i["status"] == "RUNNING"]
            is_so = len(found) == len(workers) == count and not set(found) & set(without)
            return is_so and status["status"] == "RUNNING" and found

        return self.wait_for(running, name)

    def describe(self):
        """For a test that has failed."""
        kinds = "elasticjobs,mpijobs,pods,persistentvolumeclaims,events"
        everything = self.kubectl("get", kinds, "-o", "wide", status=None)
        logs = self.kubectl("logs", "-l", "shoal.dev/owner", "--prefix", "--tail=40", status=None)
        operator = self.cluster.run("kubectl", "logs", *OPERATOR)
        return everything.stdout + logs.stdout + operator.stdout

    def close(self):
        """The namespace stays: to delete it, the cluster would search every kind many times."""
        self.kubectl("delete", "elasticjobs,mpijobs,deployments,pods", "--all", "--wait=false")
