"""The operator's decisions, with a stand-in for the API server."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from shoal.kubernetes import informer, names
from shoal.kubernetes.api import ApiError
from shoal.kubernetes.operator import elastic, mpi, mpi_objects
from shoal.kubernetes.operator.owned_objects import Memory, OwnedObjects
from shoal.kubernetes.operator.pod_groups import GangScheduler


def mpi_job(*, suspend=False, **pod):
    role = {"replicas": 1, "template": {"spec": {"containers": [{"name": "main"}], **pod}}}
    spec = {"mpiReplicaSpecs": {"Launcher": role, "Worker": role}}
    spec |= {"runPolicy": {"suspend": suspend}, "launcherCreationPolicy": "AtStartup"}
    return names.MPI_JOB.make({"name": "job", "namespace": "lab", "uid": "1"}, spec=spec)


def reconcile(job, *children):
    """Returns what was asked of the launcher's Job, by method."""
    api = mock.Mock(**{"get.return_value": None})
    mpi.reconcile(OwnedObjects(api, job, list(children), Memory()), 0)
    calls = (call for call in api.method_calls if call[0] != "get")
    return {method: given[0] for method, given, _ in calls if given[0]["kind"] == "Job"}


def test_what_kueue_adds_as_it_admits_a_job_reaches_the_launcher():
    waiting = reconcile(mpi_job(suspend=True))["create"]
    assert (waiting["spec"]["suspend"], waiting["spec"]["podReplacementPolicy"]) == (True, "Failed")
    assert list(reconcile(mpi_job(), waiting)) == ["patch"]
    admitted = mpi_job(nodeSelector={"flavor": "spot"})
    assert list(reconcile(admitted, waiting)) == ["delete"]
    running = reconcile(admitted)["create"]
    assert running["spec"]["template"]["spec"]["nodeSelector"] == {"flavor": "spot"}
    assert reconcile(mpi_job(), running) == {}
    assert list(reconcile(mpi_job(suspend=True), running)) == ["patch"]


@pytest.mark.parametrize(
    ("pod", "policy"),
    [
        ({}, None),
        ({"hostNetwork": True}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "ClusterFirst"}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "None"}, "None"),
    ],
)
def test_pods_on_the_hosts_network_resolve_the_workers_names(pod, policy):
    job = mpi_job(**pod)
    pods = mpi_objects.worker_pod(job, 0), mpi_objects.launcher_job(job)["spec"]["template"]
    assert [pod["spec"].get("dnsPolicy") for pod in pods] == [policy, policy]


def pod_group(operator, job, *children):
    """The spec with which it is made or patched."""
    api = mock.Mock(**{"get.return_value": None})
    owned_objects = OwnedObjects(api, job, list(children), Memory())
    operator.reconcile(owned_objects, 0, GangScheduler("coscheduler"))
    calls = (given for method, given, _ in api.method_calls if method != "get")
    return next((given[-1]["spec"] for given in calls if given[0]["kind"] == "PodGroup"), None)


@pytest.mark.parametrize(
    ("launcher", "policy", "size", "cpu"),
    [
        ("AtStartup", {}, 4, "1200m"),
        ("AtStartup", {"minAvailable": 2}, 2, "600m"),
        ("AtStartup", {"minResources": {"cpu": "9"}, "scheduleTimeoutSeconds": 5}, 4, "9"),
        ("WaitForWorkersReady", {"minAvailable": 4}, 3, "900m"),
    ],
)
def test_an_mpi_jobs_gang_is_never_larger_than_its_pods(launcher, policy, size, cpu):
    resources = {"requests": {"cpu": 0.3}, "limits": {"cpu": 2}}
    job = mpi_job(containers=[{"name": "main", "resources": resources}])
    roles = job["spec"]["mpiReplicaSpecs"]
    roles["Worker"] = roles["Worker"] | {"replicas": 3}
    job["spec"] |= {"launcherCreationPolicy": launcher, "runPolicy": {"schedulingPolicy": policy}}
    timeout = {key: policy[key] for key in policy.keys() & {"scheduleTimeoutSeconds"}}
    assert pod_group(mpi, job) == {"minMember": size, "minResources": {"cpu": cpu}} | timeout


@pytest.mark.parametrize(
    ("spec", "kept", "size"), [({"minWorkers": 2}, None, 2), ({}, {"workers": 3}, 3), ({}, None, 1)]
)
def test_an_elastic_jobs_gang_follows_what_its_program_needs(spec, kept, size):
    metadata = {"name": "job", "namespace": "lab", "uid": "1", "creationTimestamp": "2025-01-01"}
    status = {"roster": [{"index": n, "attempt": n + 1} for n in range(3)], "kept": kept}
    spec = {"workers": 3, "maxWorkers": 8, "storage": "0", **spec}
    job = names.ELASTIC_JOB.make(metadata, spec=spec, status=status)
    group = names.COSCHEDULING_GROUP.make({"name": "job"}, spec={"minMember": 3})
    assert pod_group(elastic, job) == {"minMember": size}
    assert pod_group(elastic, job, group) == (None if size == 3 else {"minMember": size})


def test_a_scheduling_policy_is_not_ignored_in_silence():
    api, job = mock.Mock(**{"get.return_value": None}), mpi_job()
    job["spec"]["runPolicy"]["schedulingPolicy"] = {"minAvailable": 2}
    mpi.reconcile(OwnedObjects(api, job, [], Memory()), 0)
    assert "--gang-scheduling" in api.patch.call_args[0][1]["status"]["message"]


def test_a_watch_outlasts_any_error(monkeypatch, caplog):
    errors = [ValueError("cut short"), KeyError("object"), *[ApiError(500, "busy")] * 3]
    pauses, recovered = [], threading.Event()
    items = [{"metadata": {"uid": uid}} for uid in ("odd", "plain")]

    def watch(*_, **__):
        if errors:
            raise errors.pop(0)
        recovered.set()
        threading.Event().wait()

    api = mock.Mock(watch=watch)
    api.list.return_value = {"items": items, "metadata": {"resourceVersion": "1"}}
    monkeypatch.setattr(informer, "time", SimpleNamespace(sleep=pauses.append, monotonic=float))
    on_change = mock.Mock(side_effect=lambda item: {"plain": None}[item["metadata"]["uid"]])
    copy = informer.Informer(api, names.POD, None, on_change)
    assert recovered.wait(60)
    assert (pauses, copy.all(), on_change.call_count) == ([1, 2, 4, 8, 8], items, 12)
    assert caplog.text.count("cannot watch pods") == 3
