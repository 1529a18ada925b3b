"""A program on Shoal's loop under the real torchrun, mpirun and srun."""

import json

import pytest

from tests.harness import python

CLASSIFIER = python("classifier.py")


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun", "srun"])
def test_it_runs_at_a_fixed_size_with_the_same_result(site, bed, calm, launcher):
    if launcher == "torchrun":
        flags = "torchrun", "--nnodes=2", "--master-addr=node1", "--no-python"
        nodes = [
            site.start(host, *flags, f"--node-rank={rank}", *CLASSIFIER)
            for rank, host in enumerate((bed.node1, bed.node2))
        ]
    elif launcher == "mpirun":
        exported = [word for name in site.env for word in ("-x", name)]
        nodes = [site.start(bed.ctl, "mpirun", "-H", "node1,node2", *exported, *CLASSIFIER)]
    else:
        nodes = [site.start(bed.ctl, "srun", "--nodes=2", *CLASSIFIER)]
    for node in nodes:
        node.wait()
    trace = map(json.loads, (site.folder / "trace").read_text().splitlines())
    endings = {(e["rank"], e["size"], e["hash"]) for e in trace if e["event"] == "finish"}
    assert endings == {(rank, 2, calm(CLASSIFIER)["hash"]) for rank in range(2)}
    assert len(list(site.folder.glob("shoal-output/*/model.pt"))) == 1
