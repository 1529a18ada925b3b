"""python -m shoal.cli.doctor.compute_node JOB asks, from inside a job, as its coordinator would."""

import os
import sys

import msgspec
from msgspec import Struct

from shoal.backends.slurm import commands, login_node
from shoal.common.job.store import JobFolder
from shoal.errors import ShoalError


class Answer(Struct):
    refusal: str
    """Why this node cannot queue further workers, if it cannot."""


def ask(name: str) -> Answer:
    record = JobFolder.named(name).read_record()
    try:
        commands.own_jobs()
        login_node.try_out(record)
    except ShoalError as error:
        return Answer(str(error))
    return Answer("")


if __name__ == "__main__" and os.environ.get("RANK") == "0":
    print(msgspec.json.encode(ask(sys.argv[1])).decode())
