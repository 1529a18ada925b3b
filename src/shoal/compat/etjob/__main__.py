"""python -m shoal.compat.etjob FOLDER TERM

Takes the term after TERM, says so on standard output, and runs the job's command to its end.
"""

import os
import sys
from pathlib import Path

from shoal.common.job.store import JobFolder
from shoal.compat.etjob.launcher import Launcher
from shoal.errors import ShoalError

if os.fork() == 0:  # Out of the starter's process tree, which may be killed whole.
    folder = JobFolder(Path(sys.argv[1]))
    try:
        Launcher(folder).run(int(sys.argv[2]))
    except (ShoalError, OSError):
        if folder.exists():
            raise
os._exit(0)
