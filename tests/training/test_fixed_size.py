"""Shoal's loop as ranks of another launcher, when they are stopped or one is lost."""

import json
import os
import signal

import pytest

from tests.acts import kill, send
from tests.harness import python

CLASSIFIER = python("classifier.py")
ONE_NEVER_BEGINS = """
import torch, shoal, shoal.training.replica.link as link
link._LATE_AFTER, link._ABSENT_AFTER = 0.1, 0.2
run = shoal.join()
open("gate", "r" if run.is_leader else "w").close()
assert run.is_leader
run.track(model=torch.nn.Linear(1, 1))
for step in run.steps(torch.zeros(8, 1), batch_size=1, global_batch_size=2, epochs=1):
    pass
"""


@pytest.fixture
def run_ranks(lab, warm_python):
    def run(*acts, program=CLASSIFIER):
        """Returns each rank's exit status and errors."""
        (lab.folder / "once-0").unlink(missing_ok=True)
        env = {"ACTS": json.dumps(acts), "SCRATCH": str(lab.folder), "SHOAL_OUTPUT_DIR": "out"}
        env |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
        ranks = warm_python.run(program, *(env | {"OMPI_COMM_WORLD_RANK": rank} for rank in "01"))
        return [rank.returncode for rank in ranks], [rank.stderr for rank in ranks]

    return run


def test_a_signal_or_a_lost_rank_leaves_a_checkpoint_to_resume_from(lab, calm, run_ranks):
    statuses, errors = run_ranks(send(signal.SIGTERM, 3, 1))
    assert (statuses, "stopped, with a checkpoint of step 4" in errors[0]) == ([75, 75], True)

    statuses, errors = run_ranks(kill(9, 0))
    assert statuses == [-signal.SIGKILL, 1]
    assert "resuming from the checkpoint of step 4" in errors[0]
    assert "another rank was lost" in errors[1]

    statuses, errors = run_ranks()
    assert (statuses, "from the checkpoint of step 9" in errors[0]) == ([0, 0], True)
    last = json.loads((lab.folder / "trace").read_text().splitlines()[-1])
    assert last["hash"] == calm(CLASSIFIER)["hash"]


def test_a_rank_that_fails_before_its_first_step_is_not_awaited_for_ever(lab, run_ranks):
    os.mkfifo("gate")  # Both ranks get through `shoal.join` before either goes on.
    statuses, errors = run_ranks(program=lab.script(ONE_NEVER_BEGINS))
    assert statuses == [1, 1]
    assert "waiting for the other ranks of mpirun" in errors[0]
    assert "did not reach its first step within 0.2 s" in errors[0]
