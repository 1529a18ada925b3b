"""Watches jobs and their pods, and brings each job's objects in line whenever either changes."""

import logging
import threading
import time
from collections import defaultdict

from shoal.errors import ShoalError
from shoal.kubernetes import names, schemas
from shoal.kubernetes.api import Api
from shoal.kubernetes.informer import Informer
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.operator import elastic, mpi
from shoal.kubernetes.operator.owned_objects import Memory, OwnedObjects
from shoal.kubernetes.operator.pod_groups import GangScheduler

_RESYNC = 5.0
"""For what no event announces: a quota with room again, or a time that has passed."""
_REST = 0.05
_log = logging.getLogger(__name__)


class Operator:
    def __init__(self, api: Api, namespace: str | None, gang_scheduler: str | None) -> None:
        self._api = api
        self._scheduler = GangScheduler(gang_scheduler) if gang_scheduler else None
        self._due: set[str] = set()
        self._news = threading.Condition()
        self._memories: defaultdict[str, Memory] = defaultdict(Memory)
        self._serves_mpi_jobs: bool | None = None
        self._jobs = [
            Informer(api, kind, namespace, self._on_change)
            for kind in (names.ELASTIC_JOB, names.MPI_JOB)
        ]
        groups = [self._scheduler.kind] if self._scheduler else []
        self._children = [
            Informer(api, kind, namespace, self._on_change, label_selector=names.OWNER_LABEL)
            for kind in (names.POD, names.BATCH_JOB, *groups)
        ]

    def run(self) -> None:
        for informer in self._children:
            informer.is_filled.wait()
        _log.info("watching for jobs")
        resync_at = 0.0
        while True:
            with self._news:
                self._news.wait_for(lambda: self._due, max(resync_at - time.monotonic(), 0))
                due, self._due = self._due, set()
            jobs = {job["metadata"]["uid"]: job for kind in self._jobs for job in kind.all()}
            if time.monotonic() >= resync_at:
                resync_at, due = time.monotonic() + _RESYNC, set(jobs)
                for uid in set(self._memories) - jobs.keys():
                    del self._memories[uid]
            self._reconcile([jobs[uid] for uid in due if uid in jobs])
            time.sleep(_REST)

    def _on_change(self, item: Object) -> None:
        owner = dig(item, "metadata", "labels", names.OWNER_LABEL)
        if owner and item["kind"] == names.POD.name:
            self._memories[owner].on_pod(item)
        with self._news:
            self._due.add(owner or item["metadata"]["uid"])
            self._news.notify()

    def _reconcile(self, jobs: list[Object]) -> None:
        children: defaultdict[tuple[str, str], list[Object]] = defaultdict(list)
        for child in (child for kind in self._children for child in kind.all()):
            metadata = child["metadata"]
            children[metadata["namespace"], metadata["labels"][names.OWNER_LABEL]].append(child)
        is_checked = False
        for job in jobs:
            metadata = job["metadata"]
            if "deletionTimestamp" in metadata:
                continue
            own = children[metadata["namespace"], metadata["uid"]]
            owned_objects = OwnedObjects(self._api, job, own, self._memories[metadata["uid"]])
            try:
                if job["kind"] == names.ELASTIC_JOB.name:
                    elastic.reconcile(owned_objects, time.time(), self._scheduler)
                    continue
                if not is_checked:
                    self._check_who_serves_mpi_jobs()
                    is_checked = True
                if self._serves_mpi_jobs:
                    mpi.reconcile(owned_objects, time.time(), self._scheduler)
            except ShoalError as error:
                owned_objects.complain(str(error))
            except Exception as error:  # One job's malformed template must not stop the others.
                owned_objects.complain(f"its spec cannot be used: {error!r}")

    def _check_who_serves_mpi_jobs(self) -> None:
        is_ours = schemas.is_shoals(self._api.resources(names.MPI_JOB.api_version))
        if not is_ours and self._serves_mpi_jobs is not False:
            _log.info("MPIJob is defined by another operator, and is left to that one")
        self._serves_mpi_jobs = is_ours
