"""Keeps an ElasticJob's status and the job's folder in step with each other."""

import contextlib
import os
import threading
import time

import msgspec
from msgspec.structs import replace

from shoal.client.folder_job import FolderJob
from shoal.errors import ShoalError
from shoal.kubernetes import names
from shoal.kubernetes.api import Api, ApiError
from shoal.kubernetes.elastic_job import ResourceStatus
from shoal.kubernetes.informer import Informer
from shoal.kubernetes.names import Object
from shoal.kubernetes.pods import REPORTS_FILE

_PROGRESS_EVERY = 5.0
"""Each write is one to the cluster's etcd, so mere progress is published no more often."""


class StatusSync:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name, self._pod = api, name, os.environ[names.POD_VARIABLE]
        self._turn = threading.Lock()
        self._published: tuple[object, object, float] = (None, None, 0.0)
        self._job: FolderJob
        self._watch: Informer
        self.resource = self._api.patch(self.read(), {"status": {"incumbent": self._pod}}, "status")
        """It may lag a little."""

    def read(self) -> Object:
        if (resource := self._api.get(names.ELASTIC_JOB, self._name)) is None:
            raise ApiError(404, f"job {self._name} was deleted")
        return resource

    def follow(self, job: FolderJob) -> None:
        self._job, own = job, f"metadata.name={self._name}"
        self._watch = Informer(
            self._api, names.ELASTIC_JOB, self._api.namespace, self._take, field_selector=own
        )

    def publish(self) -> None:
        with self._turn:
            term = self._job.folder.read_term()
            assert term is not None
            if term == self._job.folder.blank_term(term.number):
                return  # On its empty roster the operator would delete every worker.
            # A coordinator that has died is about to be replaced, and is no failure of the job.
            status = self._job.stored_status() if term.ended else self._job.folder.read_status()
            roster = () if term.ended else term.workers
            fields = {"job": status, "roster": roster, "term": term.number, "kept": term.kept}
            instances = [replace(i, note="") for i in status.instances]
            gist = (
                *(status.status, status.workers, instances, status.events),
                *(status.refused_suspensions, roster, term.number, term.kept),
            )
            is_due = time.monotonic() - self._published[2] > _PROGRESS_EVERY
            if gist != self._published[0] or (is_due and status != self._published[1]):
                changes = {"status": msgspec.to_builtins(fields, str_keys=True)}
                self._api.patch(self.resource, changes, "status")
                self._published = gist, status, time.monotonic()

    def set_size(self, workers: int) -> None:
        self._api.patch(self.resource, {"spec": {"replicas": workers}}, "scale")

    def is_being_deleted(self) -> bool:
        """A token that no longer works proves nothing: it goes with a pod that is forced out."""
        try:
            return "deletionTimestamp" in self.read()["metadata"]
        except ApiError as error:
            is_seen_to_go = (
                "deletionTimestamp" in self.resource["metadata"] or not self._watch.all()
            )
            return error.code == 404 or (is_seen_to_go and self._watch.is_filled.is_set())

    def _take(self, resource: Object) -> None:
        resource_status = ResourceStatus.of(resource)
        is_the_same = resource["metadata"]["uid"] == self.resource["metadata"]["uid"]
        if not is_the_same or resource_status.incumbent != self._pod:
            os._exit(0)  # This pod's node was given up for lost, and another launcher has begun.
        self.resource = resource
        with contextlib.suppress(OSError, ShoalError):
            self._job.folder.write(REPORTS_FILE, resource_status.pods)
