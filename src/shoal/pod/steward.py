"""The first process of a launcher pod."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from shoal.depot.shelves import Shelves
from shoal.errors import ShoalError
from shoal.job.launch import Succession
from shoal.job.lease import FolderLease
from shoal.kubernetes.api import Api
from shoal.pod import counter, founding
from shoal.pod.mirror import Mirror
from shoal.pod.wishes import Wishes
from shoal.pod.workplace import reap_orphans

_TICK = 0.1


def run(name: str) -> None:
    is_stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_stopped.set())
    mirror = Mirror(Api(), name)
    job = founding.set_up(mirror)
    lines, spec = job.log(), job.folder.read_record().spec
    lines.keep_last(0)
    founding.begin(job, mirror.resource)
    wishes = Wishes(job, mirror)
    shelves = Shelves(job.folder.path, job.folder.local_side_of(spec.output_dir or ""))
    counter.serve(job, wishes, shelves)
    mirror.follow(job)
    for duty in (mirror.publish, wishes.carry_out):
        threading.Thread(target=_repeat, args=(duty,), daemon=True).start()
    succession = Succession(job.folder, FolderLease(job.folder), spec.liveness_timeout)
    while not is_stopped.is_set():
        reap_orphans()
        if (term := job.folder.read_term()) and not term.ended:
            succession.consider(term)
        for line in lines.read():
            print(line.show())
        time.sleep(_TICK)
    # If only this pod is going, training goes on, and the next launcher finds the workers.
    if mirror.is_being_deleted():
        with contextlib.suppress(ShoalError):
            job.abort("it was deleted")
    os._exit(0)


def _repeat(duty: Callable[[], None]) -> None:
    complaint = ""
    while True:
        try:
            duty()
            complaint = ""
        except ShoalError as error:  # Training does not need the API server.
            if str(error) != complaint:
                print(f"shoal: {error}")
            complaint = str(error)
            time.sleep(1)
        time.sleep(_TICK)
