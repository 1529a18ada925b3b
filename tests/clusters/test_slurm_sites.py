"""A site's own rules, and Slurm's many ways to ask for GPUs."""

import pytest

from tests.clusters.test_slurm import UNTIL_STOP, idle_cluster, queue, sbatch  # noqa: F401
from tests.harness import wait_until

SHOW = "echo $(hostname) $CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("header", "gpus"),
    [
        ("--nodes=1 --ntasks=2 --gpus-per-task=1 --exclusive", [4]),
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
    line = f"echo got $WORD $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES; {UNTIL_STOP[2]}"
    trial = site.submit(*options, "--env=WORD=it's", "--", "sh", "-c", line)
    trial.wait_for(lambda: "up 3" in trial.log())
    assert queue(site, "%C") == ["12", "12"]
    assert "[worker-1] got it's 12" in site.shoal("logs", "job").stdout
    site.write("stop", "")
    trial.wait()


def test_doctor_finds_that_nodes_may_not_call_sbatch(site):
    printed = site.shoal("doctor", "--on=slurm", "--partition=strict", "--gpus=2", status=1).stdout
    assert "warning  partition strict: it takes jobs only from ctl" in printed
    assert "ok       compute node: it runs Shoal from its folder, with 2 GPUs" in printed
    (failure,) = (line for line in printed.splitlines() if line.startswith("FAILED"))
    assert failure.endswith("name one with --submit-host")
    assert not list(site.folder.glob("home/jobs/*"))
