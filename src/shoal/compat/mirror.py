"""A node's own copy of a job's folder, so that the job shows where the real one is not shared."""

import contextlib
import os
import time

from msgspec.structs import replace

from shoal.common.control.messages import Heartbeat, Note, Output, Shutdown, Welcome
from shoal.common.job import log, processes
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import JobFolder
from shoal.common.job.term import WorkerRecord
from shoal.errors import EXIT_DEPARTED, ShoalError


class Mirror:
    """It holds the job's status and events, and the output of this node."""

    def __init__(self, folder: JobFolder, welcome: Welcome, attempt: int) -> None:
        self._folder, self._worker = folder, f"worker-{welcome.index}"
        me = WorkerRecord(welcome.index, attempt, processes.identify(os.getpid()))
        self._term = replace(welcome.term, workers=(me,))
        folder.write_term(self._term)

    def reflect(self, message: Heartbeat | Note | Output | Shutdown) -> None:
        with contextlib.suppress(OSError, ShoalError):  # Deleted, or on a full disk.
            match message:
                case Output(stream, text):
                    log.append(self._folder.log, [log.Line(self._worker, stream, text)])
                case Note(text):
                    log.append(self._folder.log, [log.Line(log.LAUNCHER, "err", text)])
                case (
                    Heartbeat(status=JobStatus() as status) | Shutdown(status=JobStatus() as status)
                ):
                    self._folder.write_status(status)
                    # A client outside this node's container can go only by the term's age.
                    self._folder.write_term(self._term)
                case Shutdown(reason, code):
                    status = self._folder.read_status()
                    state = State.SUSPENDED if code == EXIT_DEPARTED else State.FAILED
                    status.end(state, code, f"this node {reason}, and hears no more", time.time())
                    self._folder.write_status(status)
