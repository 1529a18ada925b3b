"""python -m shoal.controlplane.agent.in_container FOLDER INDEX:ATTEMPT...

An agent that Slurm's queue has started in the job's image.
"""

import os
import sys
from pathlib import Path

from shoal.common.job.store import JobFolder
from shoal.controlplane.agent import batch
from shoal.errors import ShoalError

if __name__ == "__main__":
    try:
        # The image's variables have replaced the submitter's, and must not replace --env.
        os.environ.update(JobFolder(Path(sys.argv[1])).read_record().spec.env)
        batch.main(*sys.argv[1:])
    except ShoalError as error:
        sys.exit(f"shoal: {error}")
