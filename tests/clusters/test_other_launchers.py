"""Programs under the real torchrun, srun, and the mpirun of Open MPI and of MPICH."""

import json
import os

import pytest

from tests.acts import gate
from tests.harness import python, wait_until

CLASSIFIER = python("classifier.py")

# Rank 1 stays away until its run's gate is opened.
GATHER = """import os, horovod.torch as hvd
run = os.environ["RUN"]
if "1" in map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "PMI_RANK")):
    open(f"gate-{run}").read()
hvd.init()
print("".join(hvd.allgather_object(run)))"""

CHECK_THE_STORE = """import os, runpy, sys, shoal, torch.distributed as dist
def join(join=shoal.join, **options):
    run, store = join(**options), dist.TCPStore("node1", int(os.environ["MASTER_PORT"]))
    entries = [store.get(key) for key in store.list_keys() if "shoal/" in key]
    token = run._manager._peer_listener.token.encode()
    assert entries and not any(token in entry for entry in entries)
    return run
shoal.join, sys.argv = join, sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")"""


def on_two_nodes(launcher, variables):
    exported = [word for name in variables for word in ("-x", name)]
    return {
        "openmpi": ("mpirun", "-H", "node1,node2", *exported),
        "mpich": ("mpiexec.hydra", "-hosts", "node1,node2", "-n", 2),
        "srun": ("srun", "--nodes=2"),
    }[launcher]


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich", "srun"])
def test_it_runs_at_a_fixed_size_with_the_same_result(site, bed, calm, launcher):
    site.plan(gate("look", step=3, rank=0))
    if launcher == "torchrun":
        site.env["SHOAL_HOME"] = bed.private / site.name  # The hosts share no secret.
        flags = "torchrun", "--nnodes=2", "--master-addr=node1", "--no-python"
        program = "python", "-c", CHECK_THE_STORE, *CLASSIFIER[1:]
        nodes = [
            site.start(host, *flags, f"--node-rank={rank}", *program)
            for rank, host in enumerate((bed.node1, bed.node2))
        ]
    else:
        nodes = [site.start(bed.ctl, *on_two_nodes(launcher, site.env), *CLASSIFIER)]
    log = site.folder / "trace"
    wait_until(lambda: log.exists() and '"gate"' in log.read_text(), "the third step")
    if launcher != "torchrun":  # That one's own store is open.
        assert bed.node1.pythons_listen_at() == {bed.node1.address}
    (site.folder / "gate-look").write_text("")
    for node in nodes:
        node.wait()
    trace = map(json.loads, log.read_text().splitlines())
    endings = {(e["rank"], e["size"], e["hash"]) for e in trace if e["event"] == "finish"}
    assert endings == {(rank, 2, calm(CLASSIFIER)["hash"]) for rank in range(2)}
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
