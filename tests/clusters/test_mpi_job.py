"""MPIJobs on a real cluster, from images that know nothing of Shoal."""

import json
import re
import sys
from functools import partial

import yaml

from tests.clusters.kubernetes import BUSYBOX, OPERATOR, PLAIN_IMAGE, wait_until
from tests.harness import EXAMPLES, shoal

SLEEP = {"name": "worker", "image": BUSYBOX, "command": ["sleep", "999"]}


def mpi_job(name, line, workers=1, **spec):
    def role(container, **more):
        pod = {"terminationGracePeriodSeconds": 0, "containers": [container]}
        return {"template": {"spec": pod}, **more}

    launcher = role(SLEEP | {"command": ["sh", "-c", line]}, restartPolicy="Never")
    roles = {"Launcher": launcher, "Worker": role(SLEEP, replicas=workers)}
    return {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob"} | {
        "metadata": {"name": name},
        "spec": {"mpiReplicaSpecs": roles, **spec},
    }


def test_mpirun_trains_mnist_over_ssh(space):
    program = f"{sys.executable} -m shoal exec {sys.executable} {EXAMPLES}/horovod_mnist.py"
    line = (
        "mpirun --allow-run-as-root --bind-to none -np 4 --merge-stderr-to-stdout "
        f"-x PYTHONPATH -x OMP_NUM_THREADS=1 {program}"
    )
    job = mpi_job("mnist", line, 2, slotsPerWorker=2, runPolicy={"cleanPodPolicy": "Running"})
    launcher, worker = (r["template"]["spec"] for r in job["spec"]["mpiReplicaSpecs"].values())
    launcher["containers"][0] |= {"image": PLAIN_IMAGE, "resources": {"requests": {"cpu": "100m"}}}
    devices = {"habana.ai/gaudi": 2, "cpu": "100m"}
    worker["containers"] = [
        {"name": "worker", "image": PLAIN_IMAGE}
        | {"securityContext": {"capabilities": {"add": ["SYS_NICE"]}}}
        | {"resources": {"requests": devices, "limits": {"habana.ai/gaudi": 2}}}
    ]
    worker |= {"hostIPC": True, "imagePullSecrets": [{"name": "private-registry"}]}
    space.apply(job)
    space.kubectl("wait", "mpijob/mnist", "--for=condition=Running", "--timeout=60s")
    pods = space.objects("pods")
    assert pods["mnist-worker-1"]["spec"]["hostIPC"]
    assert re.search(r"mnist +RUNNING +2", space.shoal("list").stdout)
    space.kubectl("wait", "mpijob/mnist", "--for=condition=Succeeded", "--timeout=140s")
    (launcher,) = space.objects("pods", "--field-selector=status.phase=Succeeded")
    printed = space.kubectl("logs", launcher).stdout
    assert float(re.findall(r"accuracy ([\d.]+)", printed)[-1]) > 0.85
    assert space.shoal("logs", "mnist", "-i", "launcher").stdout == printed
    wait_until(lambda: "mnist-worker-0" not in space.objects("pods"), "the workers to be removed")


def test_mpich_starts_ranks_that_need_not_know_the_launchers_name(space):
    show = (
        "import os, psutil, horovod.torch as hvd; hvd.init(); "
        "os.write(1, repr([hvd.size(), *psutil.Process().parent().cmdline()]).encode())"
    )
    python = f"env HOME=/tmp {sys.executable}"  # The job's ssh key is found where it is mounted.
    line = f"mpiexec.hydra {python} -m shoal exec {sys.executable} -c '{show}'"
    job = mpi_job("job", line, 2, mpiImplementation="MPICH")
    launcher, worker = (r["template"]["spec"] for r in job["spec"]["mpiReplicaSpecs"].values())
    launcher["containers"][0]["image"] = PLAIN_IMAGE
    worker["containers"] = [{"name": "worker", "image": PLAIN_IMAGE}]
    space.apply(job)
    space.kubectl("wait", "mpijob/job", "--for=condition=Succeeded", "--timeout=140s")
    ((name, pod),) = space.objects("pods", "--field-selector=status.phase=Succeeded").items()
    called = re.findall(r"\[2, \S+ '--control-port', '(\S+):", space.kubectl("logs", name).stdout)
    assert called == [pod["status"]["podIP"]] * 2


def test_the_same_file_runs_on_this_machine(lab):
    job = mpi_job(
        "job", "mpirun --allow-run-as-root printenv OMPI_COMM_WORLD_SIZE", 2, slotsPerWorker=3
    )
    assert shoal("apply", "-f", "-", "--on=local", input=json.dumps(job)).returncode == 0
    assert shoal("wait", "job").returncode == 0
    assert shoal("logs", "job").stdout.count("] 6\n") == 6


def test_the_run_policy(space):
    show = "cat /etc/mpi/hostfile; env; ls /home/mpi/.ssh"
    resolve = "until getent hosts $(cut -d' ' -f1 /etc/mpi/hostfile); do sleep 1; done"
    hosted = mpi_job("hosted", resolve, runPolicy={"cleanPodPolicy": "All"})
    for role in hosted["spec"]["mpiReplicaSpecs"].values():
        pod = role["template"]["spec"]
        pod |= {"hostNetwork": True, "containers": [pod["containers"][0] | {"image": PLAIN_IMAGE}]}
    # The operator cannot make sense of this pod, and must go on watching the others.
    odd = {"name": "odd", "labels": {"shoal.dev/owner": "nobody", "shoal.dev/attempt": "first"}}
    space.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": odd}
        | {"spec": {"containers": [SLEEP], "schedulingGates": [{"name": "never"}]}},
        hosted,
        mpi_job("failing", "exit 3", runPolicy={"backoffLimit": 0, "cleanPodPolicy": "All"}),
        mpi_job("slow", "sleep 999", runPolicy={"activeDeadlineSeconds": 2}),
        mpi_job("brief", "true", runPolicy={"ttlSecondsAfterFinished": 0}),
        mpi_job("elsewhere", "true", runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}),
        mpi_job(
            "intel",
            show,
            slotsPerWorker=3,
            mpiImplementation="Intel",
            runLauncherAsWorker=True,
            sshAuthMountPath="/home/mpi/.ssh",
            launcherCreationPolicy="WaitForWorkersReady",
        ),
    )
    assert "backoff limit" in space.shoal("wait", "failing", status=1).stderr
    assert "deadline" in space.shoal("wait", "slow", status=1).stderr
    space.shoal("wait", "brief")
    space.shoal("wait", "intel")
    space.shoal("wait", "hosted")
    shown = space.shoal("logs", "intel", "-i", "launcher").stdout.splitlines()
    assert shown[:2] == [
        f"intel-{pod}.intel.{space.name}.svc:3" for pod in ("launcher", "worker-0")
    ]
    assert {"I_MPI_PERHOST=3", "K_MPI_JOB_ROLE=launcher", "authorized_keys"} <= set(shown)
    wait_until(lambda: "brief-launcher" not in space.objects("jobs"), "the time to live to pass")
    cleaned = {"failing-worker-0", "hosted-worker-0"}
    wait_until(lambda: cleaned.isdisjoint(space.objects("pods")), "the clean-up")
    workers = [name for name in space.objects("pods") if "worker" in name]
    assert workers == ["brief-worker-0", "intel-worker-0", "slow-worker-0"]
    assert space.status("brief")["status"] == "SUCCEEDED"


def test_resizing_and_suspension(space):
    old = mpi_job("job", "sleep 999", cleanPodPolicy="Running") | {"apiVersion": "kubeflow.org/v1"}
    assert "converted" in space.shoal("apply", "-f", "-", input=json.dumps(old)).stderr

    def discovered():
        script = space.objects("configmaps")["job-config"]["data"]["discover_hosts.sh"]
        return re.findall(r"^echo (job-worker-\d)\.job\.\S+\.svc:1$", script, re.MULTILINE)

    space.wait_for_workers(1)
    space.shoal("scaleout", "--name=job", "--count=2")
    wait_until(lambda: len(discovered()) == 3, "three hosts")
    space.kubectl("scale", "mpijob/job", "--replicas=2")
    assert space.wait_for_workers(2) == discovered()
    space.shoal("suspend", "job")
    wait_until(lambda: not space.objects("pods"), "all pods to go")
    space.shoal("resume", "job")
    space.wait_for_workers(2)
    space.shoal("delete", "job")
    assert list(space.objects("pods,jobs,services,secrets,configmaps")) == ["kube-root-ca.crt"]


def test_a_job_is_admitted_evicted_and_admitted_again_as_by_kueue(space):
    """Kueue is not run. This writes and reads the fields that its MPIJob integration does."""
    its_pods = "training.kubeflow.org/job-name=job,training.kubeflow.org/operator-name=mpi-operator"
    gate = [{"name": "kueue.x-k8s.io/topology"}]

    def update(suspend, metadata, spec):
        template = {"template": {"metadata": metadata, "spec": spec}}
        roles = dict.fromkeys(("Launcher", "Worker"), template)
        edit = json.dumps({"spec": {"runPolicy": {"suspend": suspend}, "mpiReplicaSpecs": roles}})
        space.kubectl("patch", "mpijob/job", "--type=merge", f"--patch={edit}")

    def active():
        counts = space.objects("mpijobs")["job"]["status"]["replicaStatuses"]
        return sum(role["active"] for role in counts.values())

    def admitted_pods(flavor):
        pods = space.objects("pods", "-l", f"{its_pods},flavor={flavor}")
        return len(pods) == 3 and pods

    policy = {"launcherCreationPolicy": "AtStartup", "runPolicy": {"suspend": True}}
    space.apply(mpi_job("job", "sleep 999", 2, **policy))
    space.kubectl("wait", "mpijob/job", "--for=condition=Suspended", "--timeout=60s")
    assert (active(), space.objects("pods")) == (0, {})
    for flavor in ("spot", "reserved"):
        placement = {
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "tolerations": [{"key": flavor, "operator": "Exists"}],
            "schedulingGates": gate,
        }
        metadata = {
            "labels": {"flavor": flavor},
            "annotations": {"kueue.x-k8s.io/workload": flavor},
        }
        update(False, metadata, placement)
        for name, pod in wait_until(partial(admitted_pods, flavor), "the pods").items():
            assert pod["metadata"]["annotations"]["kueue.x-k8s.io/workload"] == flavor
            assert pod["spec"]["nodeSelector"] == placement["nodeSelector"]
            assert placement["tolerations"][0] in pod["spec"]["tolerations"]
            assert pod["spec"]["schedulingGates"] == gate
            ungate = json.dumps({"spec": {"schedulingGates": None}})
            space.kubectl("patch", f"pod/{name}", "--type=merge", f"--patch={ungate}")
        space.kubectl("wait", "mpijob/job", "--for=condition=Running", "--timeout=60s")
        wait_until(lambda: active() == 3, "all pods to be counted")
        assert space.objects("jobs")["job-launcher"]["spec"]["podReplacementPolicy"] == "Failed"
        update(True, dict.fromkeys(metadata), dict.fromkeys(placement))
        wait_until(lambda: not active(), "the quota to be free")


def test_another_operators_mpi_jobs_are_left_to_it(space):
    _, theirs = yaml.safe_load_all(space.shoal("operator", "manifests").stdout)
    del theirs["spec"]["versions"][0]["subresources"]["scale"]
    space.apply(theirs)
    try:
        wait_until(lambda: "left to" in space.shoal("operator", "manifests").stderr, "discovery")
        assert "MPIJob" not in space.shoal("operator", "manifests").stdout
        space.apply(mpi_job("job", "true"))
        logs = "kubectl", "logs", *OPERATOR
        wait_until(
            lambda: "left to that one" in space.run(*logs, status=None).stdout, "the operator"
        )
        assert not space.objects("pods,jobs,secrets")
    finally:
        ours = space.shoal("operator", "manifests", "--mpijob").stdout
        space.kubectl("apply", "-f", "-", input=ours)
    space.shoal("wait", "job")
