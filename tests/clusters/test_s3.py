"""An s3:// output folder, against a real S3-compatible server on loopback."""

import contextlib
import json
import shutil
import socket

import fsspec
import pytest
import safetensors.torch
import torch

from shoal.common.job.status import State
from tests.acts import gate, suspend
from tests.harness import python, running, shoal, wait_until
from tests.training.test_day_two import LOOP, SET_UP, listed
from tests.training.test_unsaved_work import classifier_after

CLASSIFIER = python("classifier.py", "--checkpoint-every", 4)
KEY, SECRET = "test-key", "test-secret"
LIMITED_KEY = "one-prefix"


def free_ports(count):
    with contextlib.ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    assert shutil.which("weed"), "SeaweedFS is missing; `make test-clusters` installs it"
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    limited = {"name": "limited", "credentials": [{"accessKey": LIMITED_KEY, "secretKey": SECRET}]}
    limited["actions"] = [f"{verb}:bucket/runs/first/*" for verb in ("Read", "Write", "List")]
    users = [user | {"actions": ["Admin"]}, limited]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    services = [
        f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=users.json", "-ip=127.0.0.1"),
        *("-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=16", "-master.telemetry=false"),
        "-s3.port.iceberg=0",
        *(f"-{service}={port}" for service, port in ports.items()),
    ]
    endpoint = f"http://localhost:{ports['s3.port']}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def accepts_writes():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(Exception):
            process.files.makedirs("bucket", exist_ok=True)
            process.files.pipe("bucket/probe", b"x")
            return True
        return False

    with (
        (folder / "log").open("w") as log,
        running(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        process.files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        wait_until(accepts_writes, "the S3 server")
        yield process


def test_suspend_resume_and_download(lab, calm, server, monkeypatch):
    """With credentials for the job's own prefix only."""
    url = "s3://bucket/runs/first"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", LIMITED_KEY)
    lab.start(CLASSIFIER, [suspend(9)], workers=2, output_dir=url).wait(State.SUSPENDED)
    trial = lab.start(CLASSIFIER, [gate("seen", step=11, rank=0)], workers=3, output_dir=url)
    trial.wait_for_act("gate")
    assert "is writing to s3://" in shoal("submit", "--output-dir", url, "--", "true").stderr
    trial.open_gate("seen")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 10" in trial.events()
    assert len(server.files.glob("bucket/runs/first/checkpoints/*/manifest.json")) == 3

    assert shoal("download", trial.name, "--out-dir", "got").returncode == 0
    folder = lab.folder / "got" / trial.name
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(weights, dict(torch.load(folder / "model.pt")), rtol=0, atol=0)
    metrics = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == list(range(20))


def test_a_job_with_frozen_weights_goes_back(lab, server):
    trial = lab.start(lab.script(SET_UP + LOOP), output_dir="s3://bucket/back")
    expected = trial.result()
    assert shoal("resume", trial.name, "--from", "best").returncode == 0
    assert trial.result() == expected and len(trial.trace("step", step=3)) == 2
    assert [entry["set_aside"] for entry in listed(trial.name)] == [True] * 5 + [False] * 4
    assert len(server.files.ls("bucket/back/checkpoints/frozen")) == 1


def test_a_store_that_refuses_us_is_not_taken_for_an_empty_one(lab, server):
    env = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    hasty = "import shoal.training.checkpoint.retries as retries; retries.PATIENCE = 1.0"
    trial = lab.start(classifier_after(lab, hasty), env=env, output_dir="s3://bucket/out")
    assert "cannot read the checkpoints in s3://bucket/out" in trial.wait(State.FAILED).message
    assert not trial.trace("step")
