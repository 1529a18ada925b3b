"""A run for `shoal verify`, which repeats a job as far as one of its checkpoints."""

import os

from shoal.common.checkpoint_format.layout import STOP_VARIABLE
from shoal.distributed.topic import Stopping
from shoal.training.replica.manager import ReplicaManager


def is_a_rerun() -> bool:
    return bool(os.environ.get(STOP_VARIABLE))


def stop_if_there(manager: ReplicaManager) -> None:
    """Called wherever a checkpoint can have been written. The rest of the script never runs."""
    if text := os.environ.get(STOP_VARIABLE):
        progress = manager.job.progress
        if (progress.step, progress.call) >= tuple(map(int, text.split(","))):
            manager.barrier(Stopping(), manager.checkpoints.save_or_fail)
            manager.link.ask_to_leave()
            manager.depart()
