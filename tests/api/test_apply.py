"""Manifests that were written for a cluster, on this machine."""

import json

from tests.harness import shoal, wait_until


def test_a_training_job_runs_and_is_resized(lab):
    program = "echo $WORD $WORLD_SIZE; until [ -e stop ]; do sleep 0.05; done"
    line = f"torchrun --no-python sh -c '{program}'"
    container = {"name": "main", "image": "trainer:1", "env": [{"name": "WORD", "value": "size"}]}
    roles = {
        "launcher": {
            "template": {"spec": {"containers": [container | {"command": ["sh", "-c", line]}]}}
        },
        "worker": {
            "replicas": 2,
            "template": {"spec": {"containers": [container], "hostIPC": True}},
        },
    }

    def apply(kind, **spec):
        head = {"apiVersion": "kai.alibabacloud.com/v1alpha1", "kind": kind}
        text = json.dumps(head | {"metadata": {"name": "job"}, "spec": spec})
        return shoal("apply", "-f", "-", "--on=local", input=text)

    assert "ignored here: hostIPC, image" in apply("TrainingJob", etReplicaSpecs=roles).stderr
    wait_until(lambda: "size 2" in shoal("logs", "job").stdout, "two workers")
    wrong = apply("ScaleIn", selector={"name": "job"}, toDelete={"podNames": ["job-worker-0"]})
    assert (wrong.returncode, "came last: job-worker-1" in wrong.stderr) == (2, True)
    assert (
        "now has 3 workers"
        in apply("ScaleOut", selector={"name": "job"}, toAdd={"count": 1}).stdout
    )
    wait_until(lambda: "size 3" in shoal("logs", "job").stdout, "three workers")
    (lab.folder / "stop").touch()
    assert shoal("wait", "job").returncode == 0
