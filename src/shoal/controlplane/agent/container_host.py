"""python -m shoal.controlplane.agent.container_host FOLDER COMMAND...

Runs the srun of a Slurm job whose agents are in containers. A coordinator that they started would
lack Slurm's commands, so this process starts one for them whenever the job has none.
"""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

from shoal.common.job.launch import Failover
from shoal.common.job.lease import FolderLease
from shoal.common.job.store import JobFolder
from shoal.controlplane.agent.batch import retire
from shoal.controlplane.agent.launch_style import LaunchStyle
from shoal.errors import ShoalError

_POLL = 1.0
_HEALTHY_BEATS = 30


def main(folder: JobFolder, command: list[str]) -> int:
    record = folder.read_record()
    failover = Failover(folder, FolderLease(folder), record.spec.liveness_timeout)
    for number in LaunchStyle.stop_signals:  # Slurm signals the agents too, and they end first.
        signal.signal(number, lambda *_: None)
    with subprocess.Popen(command) as srun:
        while srun.poll() is None:
            with contextlib.suppress(ShoalError, OSError):
                term = folder.read_term()
                if term and not term.ended and folder.read_record().token == record.token:
                    if term.beat > failover.first_beat + _HEALTHY_BEATS:
                        failover.on_contact()
                    if failover.is_hopeless:
                        srun.terminate()
                        sys.exit(f"shoal: cannot start a coordinator; see {folder.daemon_log}")
                    failover.consider(term)
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(_POLL)
    retire(failover.own_coordinator())
    return srun.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(JobFolder(Path(sys.argv[1])), sys.argv[2:]))
    except ShoalError as error:
        sys.exit(f"shoal: {error}")
