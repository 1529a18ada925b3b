"""A site's own rules, and Slurm's many ways to ask for GPUs."""

import re

import pytest

from tests.acts import gate
from tests.clusters.test_slurm import CLASSIFIER, UNTIL_STOP, idle_cluster, queue, sbatch  # noqa: F401
from tests.harness import wait_until

SHOW = "echo $(hostname) $CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("header", "gpus"),
    [
        ("--nodes=1 --ntasks=2 --gpus-per-task=1 --exclusive", [4]),
        ("--nodes=1 --ntasks=4 --gpus-per-task=1", [4]),
        ("--nodes=2 --gpus=6", [4, 2]),
    ],
)
def test_every_gpu_of_an_allocation_is_used(site, header, gpus):
    sbatch(site, f"#SBATCH {header} -o out -e err", f"shoal run -- sh -c '{SHOW}'")
    site.trial().wait()
    wait_until(lambda: not queue(site), "the allocation to end")
    printed = (site.folder / "out").read_text().splitlines()
    assert sorted(printed) == [f"node{n + 1} {i}" for n, had in enumerate(gpus) for i in range(had)]


def test_a_job_grows_through_the_login_node_and_gets_the_sites_cores(site):
    options = "--partition=strict", "--submit-host=ctl", "--sbatch=--gpus-per-node=2", "--workers=2"
    line = f"echo got $WORD $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES $NCCL_HOSTID; {UNTIL_STOP[2]}"
    trial = site.submit(*options, "--env=WORD=it's", "--", "sh", "-c", line)
    trial.wait_for(lambda: "up 3" in trial.log())
    assert queue(site, "%C") == ["12", "12"]
    assert "[worker-1] got it's 12" in (log := site.shoal("logs", "job").stdout)
    # Two jobs cannot see each other's GPUs, so NCCL must take them for two hosts.
    assert set(re.findall(r"got .*-(\d+)$", log, re.M)) == set(queue(site))
    site.write("stop", "")
    trial.wait()


def test_doctor_finds_that_nodes_may_not_call_sbatch(site):
    printed = site.shoal("doctor", "--on=slurm", "--partition=strict", "--gpus=2", status=1).stdout
    assert "warning  partition strict: it takes jobs only from ctl" in printed
    assert "ok       compute node: it runs Shoal from its folder, with 2 GPUs" in printed
    (failure,) = (line for line in printed.splitlines() if line.startswith("FAILED"))
    assert failure.endswith("name one with --submit-host")
    assert not list(site.folder.glob("home/jobs/*"))


@pytest.mark.long
@pytest.mark.parametrize("way", ["queue", "allocation"])
def test_a_job_that_is_requeued_whole_goes_on(site, calm, way):
    site.plan({"do": "meet", "at": "step", "step": 4})
    if way == "queue":
        trial = site.submit("--on=slurm", "--", *CLASSIFIER)
    else:
        sbatch(site, f"exec shoal run --name job -- {' '.join(CLASSIFIER)}")
        trial = site.trial()
    trial.wait_for_act("meet")
    site.run("scontrol", "requeue", *queue(site))
    wait_until(lambda: trial.trace("finish"), "the job to run again")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert [entry["step"] for entry in trial.trace("step")] == list(range(20))
    wait_until(lambda: not queue(site), "the queue to empty")


@pytest.mark.long
@pytest.mark.parametrize("way", ["queue", "allocation"])
def test_a_job_whose_last_node_fails_is_requeued_and_goes_on(site, bed, calm, way):
    site.plan(gate("crash", step=10))
    command = *CLASSIFIER, "--checkpoint-every=4"
    if way == "queue":
        trial = site.submit("--on=slurm", "--", *command)
    else:
        sbatch(site, f"exec shoal run --name job -- {' '.join(command)}")
        trial = site.trial()
    trial.wait_for_act("gate")
    wait_until(lambda: list(trial.job.folder.output.glob("*/*/manifest.json")), "a checkpoint")
    host = bed.hosts[trial.instance("worker-0").node]
    host.crash()
    host.boot()
    wait_until(lambda: trial.trace("finish"), "the job to run again")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step" in trial.events()
