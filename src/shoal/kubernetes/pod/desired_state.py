"""A job's size and suspension, whether they are asked for by kubectl or by Shoal's client."""

import contextlib
import threading
from collections.abc import Iterator

from shoal.client.folder_job import FolderJob
from shoal.common.control.messages import Abort, Resume, Scale
from shoal.common.job import log
from shoal.common.job.status import State
from shoal.errors import ShoalError
from shoal.kubernetes.names import Object
from shoal.kubernetes.pod import bootstrap
from shoal.kubernetes.pod.status_sync import StatusSync


class DesiredState:
    def __init__(self, job: FolderJob, status_sync: StatusSync) -> None:
        self._job, self._status_sync = job, status_sync
        self._turn = threading.RLock()
        self._resizes = 0
        self._is_suspending = False
        self._refused = job.folder.read_status().refused_suspensions
        term = job.folder.read_term()
        size = term and (term.kept.workers if term.kept else len(term.workers))
        if status_sync.resource["spec"].get("autoscale"):  # Only an edit to `workers` counts.
            size = None
        self._size: int = size or status_sync.resource["spec"]["workers"]
        """What the ElasticJob and the coordinator last agreed on."""

    def carry_out(self) -> None:
        """What the ElasticJob's spec asks for."""
        with self._turn:
            if self._next_step(self._status_sync.resource["spec"]) is None:
                return
            resource = self._status_sync.read()  # The watch may not show the last change yet.
            match self._next_step(spec := resource["spec"]):
                case "suspend":
                    self._job.request_suspension()
                    self._is_suspending = True
                case "resume":
                    self._resume(resource)
                case "scale":
                    self._follow(spec["workers"])

    def grant(self, request: Scale | Resume | Abort) -> None:
        try:
            if isinstance(request, Abort):
                self._job.abort(request.reason)
            elif isinstance(request, Resume):
                with self._turn:
                    self._resume(self._status_sync.read())
            else:
                with self._resizing():
                    self._job.scale(
                        request.count, relative=request.relative, timeout=request.timeout
                    )
        finally:
            self._status_sync.publish()

    def _next_step(self, spec: Object) -> str | None:
        status = self._job.folder.read_status()
        state = status.status
        self._refused = min(self._refused, status.refused_suspensions)  # Resuming resets the count.
        if status.refused_suspensions > self._refused:  # It is asked again once it can save.
            self._is_suspending = bool(status.checkpoint_trouble and spec.get("suspend"))
            self._refused = self._refused if self._is_suspending else status.refused_suspensions
        self._is_suspending &= state.is_active
        if spec.get("suspend"):
            return "suspend" if state.is_active and not self._is_suspending else None
        if state is State.SUSPENDED:
            return "resume"
        is_free = state.is_active and not (self._resizes or self._is_suspending)
        return "scale" if is_free and spec["workers"] != self._size else None

    def _resume(self, resource: Object) -> None:
        if not self._job.stored_status().status.is_active:
            bootstrap.take_edits(self._job, resource)
            self._job.resume(workers := resource["spec"]["workers"])
            self._size, self._is_suspending = workers, False

    def _follow(self, workers: int) -> None:
        """As with any controller, pods that cannot be scheduled go on waiting."""
        try:
            self._job.scale(workers, relative=False, timeout=0)
            self._size = workers
        except ShoalError as error:
            refusal = f"warning: the size stays at {self._size}: {error}"
            log.append(self._job.folder.log, [log.Line(log.LAUNCHER, "err", refusal)])
            self._status_sync.set_size(self._size)

    @contextlib.contextmanager
    def _resizing(self) -> Iterator[None]:
        with self._turn:
            self.carry_out()
            self._resizes += 1
        before = self._size
        try:
            yield
        finally:
            with self._turn:
                self._resizes -= 1
                status = self._job.status()
                if status.status.is_active and status.workers != before:
                    self._status_sync.set_size(status.workers)
                    self._size = status.workers
