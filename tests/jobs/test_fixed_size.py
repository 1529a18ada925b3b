"""Shoal's loop as ranks of another launcher, when they are stopped or one is lost."""

import json
import os
import signal
import subprocess

from tests.acts import kill, send
from tests.harness import PATIENCE, python


def run_ranks(lab, *acts):
    """Returns each rank's exit status and errors."""
    (lab.folder / "once-0").unlink(missing_ok=True)
    env = {"ACTS": json.dumps(acts), "SCRATCH": str(lab.folder), "SHOAL_OUTPUT_DIR": "out"}
    env |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            python("classifier.py"),
            env=os.environ | env | {"OMPI_COMM_WORLD_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for rank in range(2)
    ]
    errors = [rank.communicate(timeout=PATIENCE)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], errors


def test_a_signal_or_a_lost_rank_leaves_a_checkpoint_to_resume_from(lab, calm):
    assert run_ranks(lab, send(signal.SIGTERM, 3, 1))[0] == [75, 75]

    statuses, errors = run_ranks(lab, kill(9, 0))
    assert statuses == [-signal.SIGKILL, 1]
    assert "resuming from the checkpoint of step 4" in errors[0]
    assert "another rank was lost" in errors[1]

    statuses, errors = run_ranks(lab)
    assert (statuses, "from the checkpoint of step 9" in errors[0]) == ([0, 0], True)
    last = json.loads((lab.folder / "trace").read_text().splitlines()[-1])
    assert last["hash"] == calm(python("classifier.py"))["hash"]
