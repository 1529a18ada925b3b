"""Jobs on a cluster of several nodes, which keeps Kubernetes' own times for noticing a loss."""

import itertools
import re

import pytest

from tests.clusters.kubernetes import OPERATOR, Cluster, wait_until
from tests.clusters.test_kubernetes import elastic_job, events, trace
from tests.clusters.test_mpi_job import mpi_job
from tests.harness import PROGRAMS, python

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

TRAINING = python("classifier.py", "--epochs=80", "--checkpoint-every=5s")
PACED = f"""
import os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
after_each_step(lambda *_: os.path.exists("/signals/hurry") or time.sleep(3))
sys.path.append({str(PROGRAMS)!r})
sys.argv = {TRAINING[1:]!r}
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """One for each test, which ruins it."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.run("kubectl", "rollout", "status", *OPERATOR)
        cluster.run("kubectl", "cordon", "node1")
        cluster.add_node("node2")
        yield cluster


def wait_for_a_step(space, size):
    done = len(trace(space, "step", rank=0))
    wait_until(
        lambda: any(e["size"] == size for e in trace(space, "step", rank=0)[done:]), "a step"
    )


def nodes(space):
    return {name: pod["spec"].get("nodeName") for name, pod in space.objects("pods").items()}


def finish(space):
    (space.folder / "hurry").touch()
    space.shoal("wait", "job")
    return trace(space, "finish", rank=0)[-1]["hash"]


def test_a_job_ends_as_a_calm_run_through_a_drain_and_lost_nodes(space, cluster, calm):
    """A node holds two workers, and only the latest to be added has room."""
    (space.folder / "paced.py").write_text(PACED)
    space.submit(
        *("--workers=2", "--device=habana.ai/gaudi=4", "--liveness-timeout=12s"),
        *(f"--data-dir={space.folder}:/signals", "--env=SCRATCH=/signals", "python paced.py"),
    )
    wait_for_a_step(space, 2)

    # The drain takes the launcher and all workers at once.
    cluster.add_node("node3")
    space.kubectl("drain", "node2", "--delete-emptydir-data")
    wait_for_a_step(space, 2)
    assert list(nodes(space).values()) == ["node3"] * 3
    steps = [entry["step"] for entry in trace(space, "step", rank=0)]
    assert steps == list(range(len(steps)))
    assert not re.search("died|killed|ended", told := events(space.status())), told

    space.kubectl("uncordon", "node2")
    space.shoal("scaleout", "--name=job")
    wait_for_a_step(space, 3)
    cluster.lose_node("node2")
    space.kubectl("cordon", "node2")
    wait_for_a_step(space, 2)
    cluster.add_node("node4")
    wait_until(lambda: "node4" in nodes(space).values(), "the lost worker's replacement")
    wait_for_a_step(space, 3)

    # The launcher's node, with the leader on it.
    assert nodes(space)["job-launcher"] == "node3"
    cluster.lose_node("node3")
    space.kubectl("uncordon", "node1")
    wait_for_a_step(space, 1)
    wait_until(lambda: "node3" not in nodes(space).values(), "the lost workers' pods to go")
    wait_for_a_step(space, 3)

    assert finish(space) == calm(TRAINING)["hash"]
    steps = [entry["step"] for entry in trace(space, "step", rank=0)]
    assert all(one <= next_one for one, next_one in itertools.pairwise(steps))
    space.shoal("download", "job", "--out-dir=results")
    assert (space.folder / "results/job/model.pt").exists()


def test_jobs_get_over_the_loss_of_their_only_worker(space, cluster, calm):
    """By default Kubernetes would leave their pods alone for five minutes more."""
    impatient = {"terminationGracePeriodSeconds": 1}
    impatient["tolerations"] = [
        {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
        | {"effect": "NoExecute", "tolerationSeconds": 0}
    ]
    pod = {
        "containers": [{"name": "main", "volumeMounts": [{"name": "s", "mountPath": "/signals"}]}],
        "volumes": [{"name": "s", "hostPath": {"path": str(space.folder)}}],
    }
    aside = {"nodeName": "node1"}
    job = elastic_job(
        "job",
        command=["python", "-c", PACED],
        env={"SCRATCH": "/signals"},
        template={"spec": pod | impatient},
        launcherTemplate={"spec": pod | aside},
    )
    mpi = mpi_job("mpi", "sleep 999")
    launcher, worker = (r["template"]["spec"] for r in mpi["spec"]["mpiReplicaSpecs"].values())
    launcher |= aside
    worker |= impatient
    space.apply(job, mpi)
    space.wait_for(lambda status: status["step"] > 4)
    assert nodes(space)["job-worker-0"] == nodes(space)["mpi-worker-0"] == "node2"
    cluster.lose_node("node2")
    space.kubectl("uncordon", "node1")
    wait_until(lambda: re.search(r"resuming from .* step [1-9]", space.log()), "the resumption")
    wait_until(lambda: nodes(space).get("mpi-worker-0") == "node1", "the MPIJob's new worker")
    assert finish(space) == calm(TRAINING)["hash"]
