"""python -m shoal.controlplane.coordinator.standby FOLDER

Agents replace a dead coordinator through the job's folder. Where none of them may see that, this
process waits beside the coordinator, and does it for them.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from shoal.common.job.launch import Failover, module_command
from shoal.common.job.lease import FolderLease
from shoal.common.job.store import JobFolder
from shoal.errors import ShoalError

_POLL = 0.1


def start_if_needed(folder: JobFolder) -> None:
    spec = folder.read_record().spec
    if spec.hosts or spec.discovery_script:
        ended, _held_for_life = os.pipe()
        subprocess.Popen(module_command(__name__, str(folder.path)), stdin=ended)
        os.close(ended)


def main(folder: JobFolder) -> None:
    first, timeout = folder.last_term_number(), folder.read_record().spec.liveness_timeout
    failover = Failover(folder, FolderLease(folder), timeout)
    sys.stdin.buffer.read()
    while (term := folder.read_term()) and term.number == first and not term.ended:
        failover.consider(term)
        time.sleep(_POLL)


if __name__ == "__main__":
    with contextlib.suppress(ShoalError, OSError):  # The job was deleted.
        main(JobFolder(Path(sys.argv[1])))
