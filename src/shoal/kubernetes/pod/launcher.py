"""The first process of a launcher pod."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from shoal.client.folder_job import FolderJob
from shoal.common.job import processes
from shoal.common.job.launch import Failover
from shoal.common.job.lease import FolderLease
from shoal.errors import ShoalError
from shoal.kubernetes.api import Api
from shoal.kubernetes.fileserver.server import FileServer
from shoal.kubernetes.pod import bootstrap, server
from shoal.kubernetes.pod.desired_state import DesiredState
from shoal.kubernetes.pod.status_sync import StatusSync

_TICK = 0.1
_HEALTHY_BEATS = 30


def run(name: str) -> None:
    is_stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_stopped.set())
    status_sync = StatusSync(Api(), name)
    job = bootstrap.set_up(status_sync)
    lines, spec = job.log(), job.folder.read_record().spec
    lines.keep_last(0)
    output = job.folder.local_side_of(spec.output_dir or "")
    file_server = FileServer(job.folder.path, output, bootstrap.capacity(status_sync.resource))
    if bootstrap.awaits_payload(status_sync.resource):
        handler = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        server.receive_payload(job.folder, file_server)
        signal.signal(signal.SIGTERM, handler)
    try:
        bootstrap.begin(job, status_sync.resource)
    except OSError as error:  # Its files can still be downloaded.
        print(f"shoal: cannot start the job: {error}")
    desired_state = DesiredState(job, status_sync)
    server.serve(job, desired_state, file_server)
    status_sync.follow(job)
    for duty in (status_sync.publish, desired_state.carry_out):
        threading.Thread(target=_repeat, args=(duty,), daemon=True).start()
    failover = Failover(job.folder, FolderLease(job.folder), spec.liveness_timeout)
    while not is_stopped.is_set():
        _reap_orphans()
        with contextlib.suppress(ShoalError, OSError):
            _keep_a_coordinator(job, failover)
        for line in lines.read():
            print(line.show())
        time.sleep(_TICK)
    # If only this pod is going, training goes on, and the next launcher finds the workers.
    if status_sync.is_being_deleted():
        with contextlib.suppress(ShoalError):
            job.abort("it was deleted")
    os._exit(0)


def _keep_a_coordinator(job: FolderJob, failover: Failover) -> None:
    if (term := job.folder.read_term()) is None or term.ended:
        return
    if term.number == failover.last_started and term.beat > failover.first_beat + _HEALTHY_BEATS:
        failover.on_contact()
    if not failover.is_hopeless:
        failover.consider(term)
    elif term.holder and not processes.find(term.holder):
        job.abort(f"its coordinator keeps dying; see {job.folder.daemon_log} in the launcher pod")
        failover.on_contact()  # For when it is resumed.


def _repeat(duty: Callable[[], None]) -> None:
    complaint = ""
    while True:
        try:
            duty()
            complaint = ""
        except (ShoalError, OSError) as error:  # Training needs neither the API nor the disk.
            if str(error) != complaint:
                print(f"shoal: {error}")
            complaint = str(error)
            time.sleep(1)
        time.sleep(_TICK)


def _reap_orphans() -> None:
    """They all fall to a container's first process."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass
