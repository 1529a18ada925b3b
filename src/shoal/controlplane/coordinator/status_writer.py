"""Writes a job's status, events and log to its folder."""

import contextlib
import socket
import time

from shoal.common.job import log
from shoal.common.job.history import Recorder, Sample
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import Change, Event, Instance, State
from shoal.common.job.store import JobFolder
from shoal.common.job.term import Process
from shoal.controlplane.coordinator.metrics_relay import MetricsRelay
from shoal.controlplane.membership.actions import Finish

KEPT_EVENTS = 100


class StatusWriter:
    """No write that fails, on a full disk say, is allowed to end the training."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self.status = folder.read_status()
        self.status.node = socket.gethostname()
        self._recorder = Recorder(folder.path)
        self.metrics_relay = MetricsRelay(folder, self.status.output_dir)

    def print(self, line: log.Line) -> None:
        with contextlib.suppress(OSError):
            log.append(self._folder.log, [line])

    def announce(self, message: str, pause: float | None = None, change: Change = "") -> None:
        self._remember(Event(time.time(), message, pause, change))
        self.print(log.Line(log.LAUNCHER, "err", message))

    def save(self) -> None:
        status = self.status
        replicas = status.world_size if status.status.is_active else 0
        loss = status.loss if replicas else None
        with contextlib.suppress(OSError):
            self._folder.write_status(status)
            self._recorder.add(
                Sample(time.time(), status.step, loss, status.samples_per_second, replicas)
            )

    def close(self, finish: Finish) -> None:
        status = self.status
        status.end(finish.state, finish.exit_code, finish.message, time.time())
        status.traceback = finish.traceback
        is_marked = any(event.change == "failure" for event in status.events[-1:])
        is_failure = finish.state is State.FAILED and not is_marked
        self.announce(status.describe_end(), change="failure" if is_failure else "")
        self.save()

    def hand_back(self, finish: Finish, spec: JobSpec, launcher: Process) -> None:
        """An etjob goes on when a program ends, for as long as its command does."""
        self.status.traceback = finish.traceback
        self.announce(f"the program {finish.state.lower()}: {finish.message}".removesuffix(": "))
        self.show_only(spec, launcher, State.RUNNING)

    def show_only(self, spec: JobSpec, launcher: Process, state: State) -> None:
        status = self.status
        status.status, status.world_size, status.samples_per_second = state, 0, None
        status.message = "its command is running, and has no program on the workers"
        status.instances = [
            Instance(spec.launcher_name, "launcher", "RUNNING", status.node, launcher.pid)
        ]
        self.save()

    def _remember(self, event: Event) -> None:
        self.status.events = [*self.status.events[1 - KEPT_EVENTS :], event]
        with contextlib.suppress(OSError):
            self._recorder.add(event)
