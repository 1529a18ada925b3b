"""PodGroups on a real API server. Neither Volcano nor the coscheduling plugin runs here, so their
definitions are written from their documented fields, and no pod is held back for its group."""

import pytest

from shoal.common.documents.schema import QUANTITY, TEXT, WHOLE, record, table
from tests.clusters.kubernetes import ROOT, SHOAL_IMAGE, wait_until
from tests.clusters.test_kubernetes import IDLE
from tests.clusters.test_mpi_job import mpi_job

VOLCANO, COSCHEDULING = "scheduling.volcano.sh", "scheduling.x-k8s.io"
SIZES = "--workers=3", "--min-workers=2", "--memory=1Gi", "--device=habana.ai/gaudi=1"
NEEDS = {"memory": str(2 << 30), "habana.ai/gaudi": "2"}
POLICY = {"queue": "research", "priorityClass": "high", "scheduleTimeoutSeconds": 30}


def definition(group, version, **fields):
    spec = record(minMember=WHOLE, minResources=table(QUANTITY), **fields)
    served = {"name": version, "served": True, "storage": True}
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}", "annotations": approval},
        "spec": {"group": group, "scope": "Namespaced"}
        | {"names": {"kind": "PodGroup", "plural": "podgroups"}}
        | {"versions": [served | {"schema": {"openAPIV3Schema": record(spec=spec)}}]},
    }


def install(space, scheduler):
    values = f"--set=image={SHOAL_IMAGE},clusterWide=false,gangScheduling={scheduler}"
    space.run("helm", "install", "shoal", ROOT / "deploy/chart", values, "-n", space.name)


def groups(space, group):
    return {name: found["spec"] for name, found in space.objects(f"podgroups.{group}").items()}


def test_an_operator_of_one_namespace_serves_jobs_and_gives_them_pod_groups(space):
    with space.cluster.no_operator():
        space.submit(*SIZES, *IDLE)
        assert "no operator has taken it up" in space.status()["message"]
        space.apply(mpi_job("mpi", "true", 2, runPolicy={"schedulingPolicy": POLICY}))
        install(space, "default-scheduler")  # As where the plugin is built into that one.
        space.wait_for(lambda status: "cannot make a PodGroup" in status["message"], "mpi")
        assert not space.objects("pods", "-l", f"{COSCHEDULING}/pod-group")
        space.apply(definition(COSCHEDULING, "v1alpha1", scheduleTimeoutSeconds=WHOLE))
        space.shoal("wait", "mpi")
        wait_until(lambda: "up 1" in space.log(), "the job to start")
        for name in ("job", "mpi"):
            assert len(space.objects("pods", "-l", f"{COSCHEDULING}/pod-group={name}")) == 3
        only = {"job": {"minMember": 2, "minResources": NEEDS}}
        wait_until(lambda: groups(space, COSCHEDULING) == only, "the finished job's group to go")


@pytest.mark.long
def test_volcano_is_asked_for_each_jobs_minimum(space):
    mpi = mpi_job("mpi", "sleep 999", 2, runPolicy={"schedulingPolicy": POLICY})
    with space.cluster.no_operator():
        space.apply(definition(VOLCANO, "v1beta1", queue=TEXT, priorityClassName=TEXT), mpi)
        space.submit(*SIZES, f"--annotation={VOLCANO}/queue-name=lab", *IDLE)
        install(space, "volcano")
        wait_until(lambda: len(space.objects("pods", "-l", "shoal.dev/owner")) == 7, "all pods")
        assert groups(space, VOLCANO) == {
            "job": {"minMember": 2, "minResources": NEEDS, "queue": "lab"},
            "mpi": {"minMember": 3, "queue": "research", "priorityClassName": "high"},
        }
        for name, pod in space.objects("pods", "-l", "shoal.dev/owner").items():
            group = pod["metadata"].get("annotations", {}).get("scheduling.k8s.io/group-name")
            wanted = (
                ("default-scheduler", None) if name == "job-launcher" else ("volcano", name[:3])
            )
            assert (pod["spec"]["schedulerName"], group) == wanted
        space.kubectl("delete", "mpijob/mpi", "--wait=false")
        space.shoal("suspend", "job")
        wait_until(lambda: not groups(space, VOLCANO), "the groups to go")
