"""Starting a job's coordinator: at submission, on resuming, or in place of a dead one."""

import subprocess
import sys

from shoal.job.store import JobFolder


def module_command(module: str, *arguments: str) -> list[str]:
    # -P keeps files in the user's folder from shadowing the modules that Shoal imports.
    return [sys.executable, "-P", "-m", module, *arguments]


def start_coordinator(
    folder: JobFolder, locks: list[int], *, take_over: bool = False
) -> "subprocess.Popen[bytes]":
    """The coordinator inherits `locks`, so the job is never without a holder of its lease."""
    role = "successor" if take_over else "founder"
    with folder.daemon_log.open("ab") as log:
        return subprocess.Popen(
            module_command("shoal.coordinator", str(folder.path), role),
            env=folder.read_record().job_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=locks,
            start_new_session=True,  # The job outlives the terminal.
        )
