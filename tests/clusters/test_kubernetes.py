"""ElasticJobs on a real cluster, with the operator in a pod under its own role."""

import base64
import contextlib
import json
import re
import shutil
import sys

import pytest
import yaml

from shoal.kubernetes import bundle
from tests import acts
from tests.clusters.kubernetes import BUSYBOX, ROOT, SHOAL_IMAGE, wait_until
from tests.harness import EXAMPLES, python

IDLE = "--", "sh", "-c", "echo up $RANK; while sleep 0.2; do :; done"
OWN = "the pod's address"
COUNTER = """
import os, time, torch, shoal
run = shoal.join()
model = torch.nn.Linear(1, 1)
run.track(model=model)
for step in run.steps(torch.zeros(8, 1), batch_size=1, global_batch_size=2, max_steps=10**6):
    for batch in step:
        step.backward(model(batch).mean())
    time.sleep(0.05)
"""


def elastic_job(name, **spec):
    """As a user writes one for kubectl."""
    spec = {"image": SHOAL_IMAGE, "command": ["echo", "trained"], "livenessTimeout": "20s"} | spec
    head = {"apiVersion": "shoal.dev/v1", "kind": "ElasticJob", "metadata": {"name": name}}
    return head | {"spec": spec}


def mounting(volume, **pod):
    container = {"name": "main", "volumeMounts": [{"name": "out", "mountPath": "/out"}]}
    return {"spec": {"containers": [container], "volumes": [{"name": "out", **volume}], **pod}}


def events(status):
    return "\n".join(event["message"] for event in status["events"])


def trace(space, event, **matching):
    """What tests/programs/rig.py has recorded in the namespace's folder."""
    path, wanted = space.folder / "trace", {"event": event, **matching}.items()
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]


def listening(space, pod):
    shown = space.kubectl("exec", pod, "--", "sh", "-c", "echo $SHOAL_POD_ADDRESS; ss -Hltn").stdout
    own, *lines = shown.splitlines()
    found = (line.split()[3].rpartition(":") for line in lines)
    return {(OWN if host == own else host, int(port)) for host, _, port in found}


def test_arenas_walk_through(space):
    command = f"""horovodrun
        --verbose --log-level=DEBUG
        -np $((${{workers}}*${{gpus}}))
        --min-np $((${{minWorkers}}*${{gpus}}))
        --max-np $((${{maxWorkers}}*${{gpus}}))
        --start-timeout 100 --elastic-timeout 1000
        --host-discovery-script /usr/local/bin/discover_hosts.sh
        python {EXAMPLES}/horovod_benchmark.py
        --num-iters=10000 --num-warmup-batches=0 --batch-size=$BATCH"""
    sizes = "--gpus=1", "--workers=3", "--max-workers=9", "--min-workers=1"
    place = f"--image={SHOAL_IMAGE}", f"--working-dir={EXAMPLES}"
    space.shoal("submit", "etjob", "--name=job", *sizes, *place, "-e", "BATCH=2", command)

    def expect(size):
        line = rf"\[0\]<stdout>:Iter #\d+: [\d.]+ img/sec on each of {size}\n$"
        wait_until(lambda: re.search(line, space.shoal("logs", "job", "--tail", 10).stdout))
        assert space.wait_for_workers(size) == [f"job-worker-{index}" for index in range(size)]

    expect(3)
    assert re.search(r"job +RUNNING +3", space.shoal("list").stdout)
    assert re.search(r"job-launcher +RUNNING +node1", space.shoal("get", "job").stdout)
    limits = space.objects("pods")["job-worker-0"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "1"}
    space.shoal("scaleout", "etjob", "--name=job", "--count=1", "--timeout=1m")
    assert space.status()["workers"] == space.objects("elasticjobs")["job"]["spec"]["workers"] == 4
    expect(4)
    space.shoal("scalein", "etjob", "--name=job", "--count=1", "--timeout=1m")
    expect(3)
    space.shoal("delete", "job")
    kinds = "elasticjobs,pods,services,secrets,roles,rolebindings,serviceaccounts"
    assert list(space.objects(kinds)) == ["default"]


@pytest.mark.timeout(420)
def test_mnist_ends_as_a_calm_run_whatever_the_cluster_does(space, lab):
    """The example runs as it is, but holds at the end of a step until the test is through."""
    shutil.copy(EXAMPLES / "mnist.py", space.folder)
    (space.folder / "paced.py").write_text(
        "import os, runpy, time\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step\n"
        "after_each_step(lambda *_: os.path.exists('/signals/hurry') or time.sleep(1))\n"
        "runpy.run_path('mnist.py', run_name='__main__')\n"
    )
    space.apply(
        *(
            {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
            | {"metadata": {"name": name}, "value": value}
            for name, value in (("low", -10), ("urgent", 10))
        )
    )
    space.submit(
        *("--sync=paced.py", "--sync=mnist.py", f"--data-dir={space.folder}:/signals"),
        *("--device=habana.ai/gaudi=2", "--preemptible-priority=low", "--", "python", "paced.py"),
    )
    space.wait_for_workers(1)
    first = space.objects("pods")["job-worker-0"]["metadata"]["uid"]
    space.kubectl("scale", "elasticjob/job", "--replicas=2")
    space.wait_for_workers(2)
    assert re.search(r"job +RUNNING +2 +2 +\d+", space.kubectl("get", "elasticjobs").stdout)

    space.delete_pods("job-worker-1")
    space.wait_for_workers(2, without=["job-worker-1"])
    assert re.search("worker-1 left", events(space.status()))

    space.delete_pods("job-launcher")
    space.wait_for(lambda status: "a new one took over" in events(status))
    space.wait_for_workers(2)
    space.kubectl("delete", "pod", "job-launcher", "--force", "--wait=false")
    space.wait_for(lambda status: events(status).count("a new one took over") == 2)
    (_, extra) = space.wait_for_workers(2)

    hungry = {"name": "main", "image": BUSYBOX, "command": ["sleep", "999"]}
    hungry["resources"] = {"limits": {"habana.ai/gaudi": 6}}
    spec = {"priorityClassName": "urgent", "terminationGracePeriodSeconds": 0}
    space.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "intruder"}}
        | {"spec": spec | {"containers": [hungry]}}
    )
    space.wait_for(lambda status: f"pod {extra}: PreemptionByScheduler" in events(status))
    space.wait_for(lambda status: any("Unschedulable" in i["note"] for i in status["instances"]))

    space.cluster.run("kubectl", "delete", "pods", "--all", "-n", "shoal-system")
    space.kubectl("delete", "pod", "intruder")
    space.wait_for_workers(2, without=[extra])
    assert space.objects("pods")["job-worker-0"]["metadata"]["uid"] == first
    (space.folder / "hurry").touch()
    space.kubectl("wait", "elasticjob/job", "--for=condition=Succeeded", "--timeout=140s")

    told = events(space.status())
    assert not re.search("died|killed|resuming|ended", told), told
    assert "a new one took over" in space.kubectl("get", "events").stdout
    local = lab.start([sys.executable, str(EXAMPLES / "mnist.py")])
    local.wait()
    (weights,) = re.findall(r"weights \w+", local.log())
    assert weights in space.log()
    assert weights in space.kubectl("logs", "job-launcher").stdout
    space.shoal("download", "job", "--out-dir=results")
    for name in ("model.pt", "model.safetensors"):
        assert (space.folder / "results/job" / name).stat().st_size > 800_000
    wait_until(lambda: list(space.objects("pods")) == ["job-launcher"], "the workers to go")


@contextlib.contextmanager
def api_server_cut_off(cluster):
    """From the pods; the test's own commands come by loopback."""
    chain = "chain in { type filter hook input priority 0; iif != lo tcp dport 6443 drop; }"
    cluster.run("nft", f"table ip outage {{ {chain}; }}")
    try:
        yield
    finally:
        cluster.run("nft", "delete table ip outage")


def test_training_goes_on_without_the_api_server(space):
    (space.folder / "count.py").write_text(COUNTER + "    print('step', step.index)\n")
    space.submit("--workers=2", "python count.py")
    space.wait_for_workers(2)

    def latest_step():
        printed = space.kubectl("logs", "job-launcher", "--tail=20").stdout
        return max(map(int, re.findall(r"\bstep (\d+)$", printed, re.MULTILINE)), default=0)

    with api_server_cut_off(space.cluster):
        space.kubectl("delete", "pod", "job-worker-1", "--wait=false")
        goal = latest_step() + 450  # These take longer than the liveness timeout.
        wait_until(lambda: latest_step() > goal, "steps during the outage")
        assert set(space.objects("pods")) == {"job-launcher", "job-worker-0"}
    space.wait_for_workers(2, without=["job-worker-1"])
    told = events(space.status())
    assert not re.search("died|killed|resuming|took over", told), told


def test_a_suspended_job_outlives_its_launcher_only_on_a_volume(space):
    measure = (
        "from shoal.common.job.output import open_filesystem\n"
        "fileserver = f'shoal://shoal-{os.environ[\"SHOAL_JOB\"]}:7463/output'\n"
        "print('free', open_filesystem(fileserver)[0].free_bytes())\n"
    )
    (space.folder / "count.py").write_text("import os\n" + measure + COUNTER)
    (disk := space.folder / "disk").mkdir()
    volume = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
    volume |= {
        "storageClassName": "standard",
        "hostPath": {"path": str(disk)},
        "claimRef": {"namespace": space.name, "name": "shoal-kept"},
    }
    space.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": space.name}}
        | {"spec": volume}
    )
    assert (
        "sending count.py" in space.submit("--storage=1Gi", "python count.py", name="kept").stderr
    )
    space.submit("--storage=0", "python count.py", name="lost")
    for name in ("kept", "lost"):
        space.wait_for(lambda status: status["step"] > 0, name)
    space.kubectl("patch", "elasticjob/lost", "--type=merge", '--patch={"spec": {"suspend": true}}')
    shutil.rmtree(obstacle := disk / "home/jobs/kept/output/checkpoints", ignore_errors=True)
    obstacle.touch()
    refusal = space.shoal("suspend", "kept", status=1).stderr
    assert re.search("not suspended, and trains on.*(Not a directory|exists)", refusal), refusal
    assert not space.objects("elasticjobs")["kept"]["spec"]["suspend"]
    reached = space.status("kept")["step"]
    obstacle.unlink()
    space.wait_for(lambda s: s["status"] == "RUNNING" and s["step"] > reached, "kept")
    assert listening(space, "kept-launcher") == {(OWN, 7462), (OWN, 7463), ("127.0.0.1", 7463)}
    assert {host for host, _ in listening(space, "kept-worker-0")} == {OWN}
    assert "count.py" in space.shoal("stacks", "kept").stdout
    step = re.search(r"suspended at step (\d+)", space.shoal("suspend", "kept").stdout)[1]
    assert 1 << 29 < int(re.search(r"free (\d+)", space.log("kept"))[1]) < 1 << 30
    change = '--patch={"spec": {"storage": 0}}'
    refusal = space.kubectl("patch", "elasticjob/kept", "--type=merge", change, status=1).stderr
    assert "storage cannot be changed" in refusal
    assert "has no volume" in events(space.status("lost"))
    space.shoal("wait", "lost", status=75)
    space.delete_pods("kept-launcher", "lost-launcher")
    assert "were lost" in space.wait_for(lambda s: s["status"] == "FAILED" and s["message"], "lost")
    assert "was lost" in space.shoal("download", "lost", status=1).stderr
    space.shoal("resume", "kept", "--workers=2", "--from", step)
    resumed = wait_until(lambda: re.search(r"resuming from .* step (\d+)", space.log("kept")))
    assert resumed[1] == step
    space.wait_for_workers(2, "kept")
    assert "-timeline-1" in space.shoal("checkpoints", "kept").stdout.splitlines()[-1]


@pytest.mark.long
def test_sharded_replicas_end_as_a_calm_run_through_a_death_and_a_suspension(space, calm):
    command = python("sharded.py", 8)
    faults = [acts.kill(2, 1, at="step"), {"do": "meet", "at": "step", "step": 5, "rank": 0}]
    space.submit(
        *("--workers=2", "--min-workers=2", "--procs=2", "--shards=2"),
        *(f"--data-dir={space.folder}:/signals", "--env=SCRATCH=/signals"),
        *(f"--env=ACTS={json.dumps(faults)}", "--", *command),
    )
    wait_until(lambda: trace(space, "act", do="meet"), "step 5")
    assert trace(space, "received")
    space.shoal("suspend", "job")
    space.shoal("resume", "job")
    space.shoal("wait", "job")
    assert re.search("resuming from .* step [56]", space.log())
    assert [entry["size"] for entry in trace(space, "finish")] == [2] * 4
    assert trace(space, "finish", leader=True)[0]["hash"] == calm(command)["hash"]
    space.shoal("download", "job", "--out-dir=results")
    assert (space.folder / "results/job/model.safetensors").exists()


def test_an_output_that_would_go_with_a_pod_is_refused(space):
    for name in ("here", "there"):
        (space.folder / name).mkdir()
    here, there = ({"hostPath": {"path": f"{space.folder}/{name}"}} for name in ("here", "there"))
    plain, user = {"spec": {"containers": [{"name": "main"}]}}, {"runAsUser": 1000}
    write = ["sh", "-c", "echo trained > /out/run/model"]
    with space.cluster.no_default_storage_class():
        refusal = space.shoal("submit", f"--image={SHOAL_IMAGE}", "true", status=2).stderr
        assert re.search("no default storage class.*--output-dir.*--storage 0", refusal)
        assert not space.objects("elasticjobs")
        space.submit("--storage=0", "true", name="declined")
        space.apply(
            elastic_job("classless"),
            elastic_job(
                "shared",
                command=write,
                outputDir="/out/run",
                template=mounting(here),
                launcherTemplate=plain,
            ),
        )
        assert "no default storage class" in space.shoal("wait", "classless", status=1).stderr
        space.shoal("wait", "declined")
        space.shoal("wait", "shared")
    space.shoal("download", "shared", "--out-dir=results")
    assert (space.folder / "results/shared/model").read_text() == "trained\n"

    refused = {
        "cannot write to the launcher's volume": elastic_job(
            "locked", template={"spec": plain["spec"] | {"securityContext": user}}
        ),
        "would be lost with each pod": elastic_job(
            "scratch", outputDir="/out", template=mounting({"emptyDir": {}})
        ),
        "not the same folder in this pod": elastic_job(  # As on two nodes.
            "apart",
            outputDir="/out",
            template=mounting(here),
            launcherTemplate=mounting(there),
            maxRestarts=0,
        ),
    }
    space.apply(*refused.values())
    for cause, job in refused.items():
        assert cause in space.shoal("wait", job["metadata"]["name"], status=1).stderr
        assert "trained" not in space.log(job["metadata"]["name"])


def test_workers_that_cannot_be_scheduled_hold_nothing_back(space):
    sizes = "--workers=2", "--min-workers=1", "--max-workers=3"
    space.submit("--gpus=1", "--device=habana.ai/gaudi=5", *sizes, *IDLE)
    space.wait_for(lambda status: status["status"] == "RUNNING")
    assert re.search(
        r"PENDING.*Unschedulable.*Insufficient habana", space.shoal("get", "job").stdout
    )
    space.shoal("scalein", "--name=job")
    late = space.shoal("scaleout", "--name=job", "--timeout=3s", status=1).stderr
    assert "did not join within 3 s (Unschedulable" in late
    wait_until(lambda: len(space.objects("pods")) == 2, "the late pod to be withdrawn")
    assert space.objects("elasticjobs")["job"]["spec"]["workers"] == 1
    assert "above --max-workers 3" in space.shoal("scale", "job", "--workers=4", status=2).stderr
    assert (
        "from minWorkers"
        in space.kubectl("scale", "elasticjob/job", "--replicas=4", status=1).stderr
    )
    change = '--patch={"spec": {"command": ["true"]}}'
    assert (
        "cannot be changed"
        in space.kubectl("patch", "elasticjob/job", "--type=merge", change, status=1).stderr
    )
    assert (
        "exists already"
        in space.shoal("submit", "--name=job", "--image=a", "true", status=2).stderr
    )


def test_get_gives_kubernetes_own_reasons(space):
    space.submit("--image=testbed.invalid/absent:1", *IDLE, name="absent")
    space.submit(f"--image={BUSYBOX}", *IDLE, name="foreign")
    space.submit("--", "python", "absent.py", name="typo")
    space.submit(
        "--memory=200Mi", "--max-restarts=0", "--", "sh", "-c", "tail /dev/zero", name="greedy"
    )
    space.wait_for(lambda s: re.search("ErrImagePull|ImagePullBackOff", s["message"]), "absent")
    assert "image has no `shoal`" in space.shoal("wait", "foreign", status=1).stderr
    assert "no script 'absent.py'" in space.shoal("wait", "typo", status=1).stderr
    assert "OOMKilled" in space.shoal("wait", "greedy", status=None).stderr

    space.kubectl("create", "quota", "devices", "--hard=requests.nvidia.com/gpu=1")
    wait_until(lambda: space.objects("quota")["devices"]["status"], "the quota to be counted")
    space.submit("--gpus=2", *IDLE)
    space.wait_for(lambda status: any("exceeded quota" in i["note"] for i in status["instances"]))
    space.kubectl("delete", "quota", "devices")
    wait_until(lambda: "up 1" in space.log(), "the job to start")


def test_a_pytorch_job_runs_with_the_other_objects_of_its_file(space):
    script = (
        "import os, torch.distributed as d; d.init_process_group('gloo'); "
        "print(os.environ['GREETING'], d.get_world_size())"
    )
    container = {
        "name": "pytorch",
        "image": SHOAL_IMAGE,
        "envFrom": [{"configMapRef": {"name": "words"}}],
    }
    container["command"] = [
        "python",
        "-m",
        "torch.distributed.run",
        "--no-python",
        "python",
        "-c",
        script,
    ]
    workers = {"replicas": "2", "template": {"spec": {"containers": [container]}}}
    bodies = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "words"},
            "data": {"GREETING": "size"},
        },
        {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"}}
        | {
            "spec": {
                "pytorchReplicaSpecs": {"Worker": workers},
                "runPolicy": {"ttlSecondsAfterFinished": 999},
            }
        },
    ]
    space.shoal("apply", "-f", "-", input=yaml.dump_all(bodies))
    space.shoal("wait", "job")
    assert space.log().count("size 2") == 2
    space.kubectl(
        "patch",
        "elasticjob/job",
        "--type=merge",
        '--patch={"spec": {"ttlSecondsAfterFinished": 0}}',
    )
    wait_until(lambda: not space.objects("elasticjobs,pods"), "the job to expire")


def test_run_passes_text_on_as_text_and_exits_with_the_jobs_status(space):
    text, token = "$(HOME) $$ `id` 'a\"b", "hf_0123456789"
    result = space.shoal(
        *("run", f"--image={SHOAL_IMAGE}", f"--env=TEXT={text}", "--max-restarts=0"),
        *("--name=job", f"--env=HF_TOKEN={token}", "--env=EMPTY=", "--", "sh", "-c"),
        'echo "$TEXT" "$0" ${#HF_TOKEN} ${EMPTY-unset}; df -k /dev/shm | tail -1; exit 7',
        text,
        status=7,
    )
    said, shared_memory = result.stdout.splitlines()
    assert said == f"{text} {text} {len(token)}"
    assert int(shared_memory.split()[1]) > 1 << 20

    assert token not in json.dumps(space.objects("elasticjobs,configmaps"))
    assert token not in json.dumps(space.objects("pods,events"))
    (secret,) = (s for s in space.objects("secrets").values() if "HF_TOKEN" in s["data"])
    assert base64.b64decode(secret["data"]["HF_TOKEN"]).decode() == token
    space.kubectl("delete", "elasticjob/job")
    wait_until(lambda: not space.objects("secrets"), "the job's Secrets to go with it")


def test_a_job_stored_in_plain_text_runs_and_takes_an_edit_when_suspended(space):
    (script := space.folder / "say.sh").write_text("echo got $A; sleep 999")
    (part,) = bundle.pack({"say.sh": str(script)})
    files = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "files"}}
    files["binaryData"] = {"part-000": base64.b64encode(part).decode()}
    job = elastic_job("job", command=["sh", "say.sh"], env={"A": "first"})
    space.apply(files, job | {"spec": job["spec"] | {"bundle": ["files"], "minWorkers": 1}})
    wait_until(lambda: "got first" in space.log(), "the first value")
    edit = "patch", "elasticjob/job", "--type=merge", "--patch"
    refusal = space.kubectl(*edit, '{"spec": {"env": {"A": "other"}}}', status=1).stderr
    assert "suspend it first" in refusal
    space.shoal("apply", "-f", "-", input=json.dumps(job))
    assert "first" not in json.dumps(space.objects("elasticjobs"))

    job["spec"]["env"]["A"] = "second"
    refusal = space.shoal("apply", "-f", "-", input=json.dumps(job), status=2).stderr
    assert re.search("change to env A.*shoal suspend job", refusal)
    moved = {"op": "add", "path": "/spec/template/spec/containers/0/image", "value": BUSYBOX}
    change = "patch", "elasticjob/job", "--type=json", f"--patch={json.dumps([moved])}"
    assert "suspend it first" in space.kubectl(*change, status=1).stderr
    space.shoal("suspend", "job")
    space.kubectl(*edit, json.dumps({"spec": {"minWorkers": None, "env": {"A": "other"}}}))
    for _ in range(2):
        space.shoal("apply", "-f", "-", input=json.dumps(job))
    assert sum("A" in secret["data"] for secret in space.objects("secrets").values()) == 2
    space.shoal("resume", "job")
    wait_until(lambda: "got second" in space.log(), "the second value")

    kept = {"workers": 1, "framework": "", "ranks": 0}
    before = space.objects("elasticjobs")["job"]["status"]
    space.delete_pods("job-launcher")
    space.wait_for(lambda status: "a new one took over" in events(status))
    after = space.objects("elasticjobs")["job"]
    assert (before["kept"], after["status"]["kept"]) == (kept, kept)
    assert "minWorkers" not in after["spec"]


def test_a_jobs_account_reaches_only_its_own_job(space):
    space.submit(*IDLE)
    wait_until(lambda: space.objects("rolebindings"), "the job's role")

    def may(*action):
        account = f"--as=system:serviceaccount:{space.name}:shoal-job"
        return space.kubectl("auth", "can-i", account, *action, status=None).returncode == 0

    assert may("patch", "elasticjobs/job", "--subresource=status")
    assert not may("patch", "elasticjobs/other", "--subresource=status")
    assert not any(
        may(*action.split()) for action in ("patch elasticjobs/job", "create pods", "get secrets")
    )


@pytest.mark.parametrize("scheduler", ["", "volcano", "coscheduler"])
def test_the_chart_renders_the_plain_manifests(space, scheduler):
    scope = ("--namespace=research", f"--gang-scheduling={scheduler}") if scheduler else ()
    chart = "shoal", ROOT / "deploy/chart", "--include-crds", f"--set=image={SHOAL_IMAGE}"
    values = f"--set=clusterWide=false,gangScheduling={scheduler}"
    where = (scope[0], values) if scope else ("--namespace=shoal-system",)
    rendered = space.run("helm", "template", *chart, *where).stdout
    plain = space.shoal("operator", "manifests", f"--image={SHOAL_IMAGE}", *scope).stdout

    def objects(text):
        found = (item for item in yaml.safe_load_all(text) if item and item["kind"] != "Namespace")
        return sorted(json.dumps(item, sort_keys=True) for item in found)

    assert objects(rendered) == objects(plain)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_job_sizes_itself_under_two_launchers_and_is_verified_from_outside(space):
    """Two workers pay, and a third does not."""
    script = COUNTER.replace("global_batch_size=2", "global_batch_size=6")
    script = script.replace("    time.sleep(0.05)", "        time.sleep(0.3 * IN_A_POD)")
    script = script.replace("run = ", "IN_A_POD = 'SHOAL_POD_ADDRESS' in os.environ\nrun = ")
    (space.folder / "paced.py").write_text(script + "    time.sleep(1.5 * (run.world_size > 2))\n")
    space.submit("--sync=paced.py", "--autoscale", "--max-workers=3", "--", "python", "paced.py")
    space.wait_for(lambda status: "autoscale: trying 2 workers" in events(status))
    space.wait_for(lambda status: "autoscale: trying 3 workers" in events(status))
    space.delete_pods("job-launcher")
    space.wait_for(lambda status: "a new one took over" in events(status))
    space.wait_for(lambda status: "autoscale: settled on 2 workers" in events(status))
    space.wait_for_workers(2)
    assert events(space.status()).count("trying 2 workers") == 1
    assert space.objects("elasticjobs")["job"]["spec"]["workers"] == 1
    space.kubectl("scale", "elasticjob/job", "--replicas=3")
    space.wait_for_workers(3)
    assert "autoscale: off" in events(space.status())
    space.shoal("suspend", "job")
    assert "is reproduced bit for bit" in space.shoal("verify", "job").stdout
