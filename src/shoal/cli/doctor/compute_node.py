"""python -m shoal.cli.doctor.compute_node JOB asks, from inside a job, as its coordinator would."""

import os
import sys

from shoal.backends.slurm import commands, login_node
from shoal.common.job.store import JobFolder
from shoal.errors import ShoalError

MARK = "compute node: "


def main(name: str) -> None:
    record = JobFolder.named(name).read_record()
    try:
        commands.own_jobs()
        login_node.try_out(record)
    except ShoalError as error:
        print(f"{MARK}{error}")
    else:
        print(MARK)


if __name__ == "__main__" and os.environ.get("RANK") == "0":
    main(sys.argv[1])
