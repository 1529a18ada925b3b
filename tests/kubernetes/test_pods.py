"""From flags to pods, and from pods' statuses to reasons."""

import contextlib
from unittest import mock

import pytest
import yaml

from shoal.api.submitting import resolve
from shoal.client import submission
from shoal.client.folder_job import FolderJob
from shoal.client.request.options import Options
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Term, WorkerRecord
from shoal.distributed.rendezvous.stores import PodStore
from shoal.errors import UsageError
from shoal.kubernetes import bundle, names
from shoal.kubernetes.client import edits
from shoal.kubernetes.elastic_options import options_of
from shoal.kubernetes.operator import elastic_objects
from shoal.kubernetes.pod import status_sync
from shoal.kubernetes.pods import report_on
from tests.harness import shoal

pytestmark = pytest.mark.usefixtures("forked_commands")


def submitted(folder, *flags):
    result = shoal("submit", "--dry-run", "-n", "lab", "--image=a", *flags, "true", cwd=folder)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)


def test_arenas_flags_reach_the_pods(tmp_path):
    flags = """--gpus=2 --gpu-resource=nvidia.com/mig-1g.10gb --device=hugepages-2Mi=1Gi --cpu=4
        --memory=8Gi --data=digits:/data --output-dir=/data/run -l team=a -a note=b
        --selector=zone=c --toleration=all --toleration=spot=yes:NoSchedule
        -p high --preemptible-priority=low
        --image-pull-secret=key --image-pull-policy=Never --service-account=reader"""
    job = submitted(tmp_path, *flags.split())
    worker = elastic_objects.worker_pod(job, WorkerRecord(1, 7, is_preemptible=True))
    launcher = elastic_objects.launcher_pod(job, has_claim=False)
    assert worker["spec"]["containers"][0]["resources"]["limits"] == {
        "hugepages-2Mi": "1Gi",
        "cpu": "4",
        "memory": "8Gi",
        "nvidia.com/mig-1g.10gb": 2,
    }
    assert set(launcher["spec"]["containers"][0]["resources"]["limits"]) == {"cpu", "memory"}
    assert [pod["spec"]["priorityClassName"] for pod in (launcher, worker)] == ["high", "low"]
    assert [t.get("tolerationSeconds") for t in launcher["spec"]["tolerations"][:-2]] == [10, 10]
    for metadata, spec in ((pod["metadata"], pod["spec"]) for pod in (launcher, worker)):
        assert (metadata["labels"]["team"], metadata["annotations"]) == ("a", {"note": "b"})
        assert spec["tolerations"][-2:] == [
            {"operator": "Exists"},
            {"operator": "Equal", "key": "spot", "value": "yes", "effect": "NoSchedule"},
        ]
        assert spec["volumes"][0]["persistentVolumeClaim"] == {"claimName": "digits"}
        assert (spec["nodeSelector"], spec["imagePullSecrets"]) == (
            {"zone": "c"},
            [{"name": "key"}],
        )
        assert (spec["serviceAccountName"], spec["containers"][0]["imagePullPolicy"]) == (
            "reader",
            "Never",
        )


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--data=digits", "CLAIM:/PATH"),
        ("--output-dir=out", "would be lost"),
        ("--output-dir=memory://out", "would be lost"),
        ("--output-dir=sftp://me:hunter2@store/out", "holds a password"),
        ("--device=a=many", "a quantity"),
        ("--sync=absent", "there is no absent"),
        ("--image=<mine>", "not an image"),
        ("--partition=gpu", "not --on slurm"),
    ],
)
def test_bad_flags(tmp_path, flag, complaint):
    result = shoal("submit", "--dry-run", "-n", "lab", "--image=a", flag, "true", cwd=tmp_path)
    assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("kind", [(), ("etjob",)])
def test_a_dry_run_shows_no_value_of_a_variable(tmp_path, kind):
    flags = "--dry-run", "-n", "lab", "--image=a", "--name=job", "-e", "HF_TOKEN=hf_0123"
    result = shoal("submit", *kind, *flags, "true", cwd=tmp_path)
    job = yaml.safe_load(result.stdout)
    assert "hf_0123" not in result.stdout + result.stderr
    reference = {"secretKeyRef": {"name": "shoal-job.env", "key": "HF_TOKEN"}}
    for pod in (
        elastic_objects.worker_pod(job, WorkerRecord(0, 1)),
        elastic_objects.launcher_pod(job, has_claim=True),
    ):
        assert {"name": "HF_TOKEN", "valueFrom": reference} in pod["spec"]["containers"][0]["env"]


@pytest.mark.parametrize(
    ("state", "is_etjob", "edit", "complaint"),
    [
        ("RUNNING", False, {"workers": 2, "memory": "1Gi", "stepTimeout": "20m"}, None),
        ("RUNNING", False, {"template": {"spec": {"nodeSelector": {"a": "b"}}}}, None),
        ("RUNNING", False, {"template": {"spec": {"containers": [{"image": "b"}]}}}, "image"),
        ("RUNNING", False, {"maxRestarts": 9}, "maxRestarts.*shoal suspend job"),
        ("SUSPENDED", False, {"workingDir": "/b"}, None),
        ("SUSPENDED", True, {"workingDir": "/b"}, "workingDir.*delete the job"),
    ],
)
def test_an_edit_reaches_all_pods_or_is_refused(state, is_etjob, edit, complaint):
    spec = {"command": ["true"], "etjob": is_etjob}
    old = {"metadata": {"name": "job"}, "spec": spec}
    old["status"] = {"job": {"name": "job", "status": state}}
    with pytest.raises(UsageError, match=complaint) if complaint else contextlib.nullcontext():
        edits.check(old, old | {"spec": spec | edit}, {"A": "b"}, {"A": "b"})


def test_a_folder_travels_without_what_is_private_or_installed(tmp_path, monkeypatch):
    for name in ("a.py", "lib/b.py", ".env", ".git/config", "env/pyvenv.cfg", "__pycache__/a.pyc"):
        (tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / name).write_text(name * 50)
    monkeypatch.setattr(bundle, "_PART_SIZE", 50)
    for number, part in enumerate(bundle.pack({".": str(tmp_path / "here")})):
        (tmp_path / f"part-{number:03d}").write_bytes(part)
    bundle.unpack(tmp_path, there := tmp_path / "there")
    assert sorted(str(p.relative_to(there)) for p in there.rglob("*")) == [
        "a.py",
        "lib",
        "lib/b.py",
    ]
    with (tmp_path / "here/data").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(UsageError, match=r"over the limit of 16 MiB.*at data"):
        bundle.pack({".": str(tmp_path / "here")})


@pytest.mark.parametrize(
    ("status", "state", "reason"),
    [
        (
            {"phase": "Failed", "reason": "Evicted", "message": "low on disk"},
            "ended",
            "Evicted: low",
        ),
        ({"state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}, "ended", "OOMKilled"),
        ({"state": {"terminated": {"exitCode": 2, "message": "a\nshoal: b\n"}}}, "ended", "b"),
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, "waiting", ""),
        ({"state": {"waiting": {"reason": "CreateContainerConfigError"}}}, "waiting", "Create"),
    ],
)
def test_a_pod_goes_by_its_first_container(status, state, reason):
    sidecar = {"name": "proxy", "state": {"running": {}}}
    statuses = {"phase": "Running", "containerStatuses": [sidecar, {"name": "main"} | status]}
    spec = {"restartPolicy": "Never", "containers": [{"name": "main"}, {"name": "proxy"}]}
    report = report_on({"metadata": {"name": "a"}, "spec": spec, "status": statuses | status})
    assert (report.state, report.reason[: len(reason) or None]) == (state, reason)


@pytest.mark.parametrize("flags", [(), ("--max-workers=4",), ("--min-workers=1",)])
def test_a_launcher_sees_a_range_only_if_the_user_gave_one(tmp_path, flags):
    job = submitted(tmp_path, "--workers=2", *flags)
    spec, _ = resolve(options_of(job["metadata"] | {"uid": "stored"}, job["spec"]))
    assert spec.allows_any_size == (flags == ("--min-workers=1",))


def test_an_mpi_job_whose_ranks_share_no_secret_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    with pytest.raises(UsageError, match=r"share no secret.*SHOAL_TOKEN"):
        PodStore.shared_token()


def test_a_term_that_cannot_be_read_is_not_published_as_an_empty_roster(tmp_path, monkeypatch):
    monkeypatch.setenv(names.POD_VARIABLE, "launcher")
    monkeypatch.setattr(status_sync, "Informer", mock.Mock())
    (tmp_path / "terms").mkdir()
    folder, sync = JobFolder(tmp_path), status_sync.StatusSync(api := mock.Mock(), "job")
    folder.write_status(
        JobStatus.first(JobSpec(name="job", command=("true",), working_dir="/"), "")
    )
    folder.write_term(Term(1, folder.name, workers=(WorkerRecord(0, 1),)))
    sync.follow(FolderJob(folder))
    sync.publish()
    (tmp_path / "terms/2").touch()
    sync.publish()
    assert [len(call.args[1]["status"]["roster"]) for call in api.patch.call_args_list[1:]] == [1]


def test_kueue_is_not_taken_for_a_gang_scheduler(tmp_path):
    refused = shoal("operator", "manifests", "--image=a", "--gang-scheduling=kueue")
    assert (refused.returncode, "leave --gang-scheduling out" in refused.stderr) == (2, True)
    labels = ("kueue.x-k8s.io/queue-name=q",)
    spec, _ = resolve(Options(command=("true",), on="kubernetes", image="a", label=labels))
    assert "one by one" in submission.notes(spec)[0]
