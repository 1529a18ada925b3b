"""Programs under the real torchrun, srun, and the mpirun of Open MPI and of MPICH."""

import json
import os

import pytest

from tests.harness import python, wait_until

CLASSIFIER = python("classifier.py")

# Rank 1 stays away until its run's gate is opened.
GATHER = """import os, horovod.torch as hvd
run = os.environ["RUN"]
if "1" in map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "PMI_RANK")):
    open(f"gate-{run}").read()
hvd.init()
print("".join(hvd.allgather_object(run)))"""


def on_two_nodes(launcher, variables):
    exported = [word for name in variables for word in ("-x", name)]
    return {
        "openmpi": ("mpirun", "-H", "node1,node2", *exported),
        "mpich": ("mpiexec.hydra", "-hosts", "node1,node2", "-n", 2),
        "srun": ("srun", "--nodes=2"),
    }[launcher]


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich", "srun"])
def test_it_runs_at_a_fixed_size_with_the_same_result(site, bed, calm, launcher):
    if launcher == "torchrun":
        flags = "torchrun", "--nnodes=2", "--master-addr=node1", "--no-python"
        nodes = [
            site.start(host, *flags, f"--node-rank={rank}", *CLASSIFIER)
            for rank, host in enumerate((bed.node1, bed.node2))
        ]
    else:
        nodes = [site.start(bed.ctl, *on_two_nodes(launcher, site.env), *CLASSIFIER)]
    for node in nodes:
        node.wait()
    trace = map(json.loads, (site.folder / "trace").read_text().splitlines())
    exit_hooks = {(e["rank"], e["size"], e["hash"]) for e in trace if e["event"] == "finish"}
    assert exit_hooks == {(rank, 2, calm(CLASSIFIER)["hash"]) for rank in range(2)}
    assert len(list(site.folder.glob("shoal-output/*/model.pt"))) == 1


@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_two_runs_of_one_command_do_not_swap_ranks(site, bed, launcher):
    mpirun = on_two_nodes(launcher, [*site.env, "PATH", "RUN"])
    command = *mpirun, "shoal", "exec", "python", "-c", GATHER

    def invitations():
        return {path.read_bytes() for path in site.folder.glob("home/meetings/*")} - {b""}

    runs = {}
    for name in "ab":
        os.mkfifo(site.folder / f"gate-{name}")
        before = invitations()
        runs[name] = site.start(bed.ctl, *command, env={"RUN": name})
        wait_until(lambda before=before: invitations() - before, "rank 0 to invite the other")
    for name, run in runs.items():
        (site.folder / f"gate-{name}").write_text("")
        assert run.wait().split().count(name * 2) == 2
