"""An MPIJob, whoever's operator serves it. Nothing of Shoal runs in its pods."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from shoal.common.job import log
from shoal.common.job.lines import Follower
from shoal.common.job.status import Event, Instance, JobStatus, State
from shoal.errors import EXIT_DEPARTED, ShoalError, UsageError
from shoal.kubernetes import names
from shoal.kubernetes.api import Api, ignoring
from shoal.kubernetes.client.resource import ResourceJob
from shoal.kubernetes.elastic_job import seconds
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.pods import report_on

_WORKERS = "spec", "mpiReplicaSpecs", "Worker", "replicas"
_ENDINGS = {
    "Succeeded": (State.SUCCEEDED, 0),
    "Failed": (State.FAILED, 1),
    "Suspended": (State.SUSPENDED, EXIT_DEPARTED),
}
_TIME_TO_RESUME = 30.0
_SEARCHED_LINES = 20_000


def mpi_status(resource: Object) -> JobStatus:
    metadata, conditions = resource["metadata"], dig(resource, "status", "conditions", default=[])
    holding = {c["type"]: c for c in conditions if c["status"] == "True"}
    status = JobStatus(
        name=metadata["name"],
        namespace=metadata["namespace"],
        status=State.RUNNING if "Running" in holding else State.PENDING,
        message=dig(resource, "status", "message", default=""),
        workers=dig(resource, *_WORKERS, default=0),
        created_at=seconds(metadata["creationTimestamp"]),
        events=[Event(seconds(c["lastTransitionTime"]), c["message"]) for c in holding.values()],
    )
    if ending := next((kind for kind in _ENDINGS if kind in holding), None):
        message = "" if ending == "Succeeded" else holding[ending]["message"]
        status.end(*_ENDINGS[ending], message, seconds(holding[ending]["lastTransitionTime"]))
    return status


class MpiJob(ResourceJob):
    def stored_status(self) -> JobStatus:
        return mpi_status(self._resource())

    def status(self) -> JobStatus:
        resource = self._resource()
        status = mpi_status(resource)
        for pod in _pods(self._api, self.name):
            report, role = report_on(pod), pod["metadata"]["labels"][names.MPI_ROLE_LABEL]
            state = "LEAVING" if report.state == "leaving" else pod["status"]["phase"].upper()
            status.instances.append(
                Instance(report.name, role, state, report.node, None, report.reason)
            )
        status.world_size = self._running(status) * resource["spec"].get("slotsPerWorker", 1)
        return status

    def scale(self, count: int, *, relative: bool, timeout: float) -> bool:
        before = self._require_running("scaled").workers
        if (size := count + (before if relative else 0)) < 1 or not before:
            raise UsageError(f"job {self.name} has {before} workers, and cannot have {size}")
        self._resize(size)
        if not timeout or self._comes_true(lambda: self._has_settled(size), timeout):
            return timeout > 0
        late = [i for i in self.status().instances if i.role == "worker" and i.status != "RUNNING"]
        if size < before:
            raise ShoalError(f"the surplus pods had not ended after {timeout:g} s, and will")
        self._resize(before)
        reason = next((f" ({i.note})" for i in late if i.note), "")
        raise ShoalError(
            f"the new workers did not run within {timeout:g} s{reason}; the job goes on without"
        )

    def request_suspension(self) -> None:
        self._require_running("suspended")
        self._change(runPolicy={"suspend": True})

    def resume(self, workers: int | None = None, go_back: Callable[[], None] | None = None) -> None:
        if go_back:
            raise UsageError(f"job {self.name} is an MPIJob, whose checkpoints are its own affair")
        if self.stored_status().status is not State.SUSPENDED:
            raise UsageError(f"job {self.name} is an MPIJob, and not suspended; apply it anew")
        if workers:
            self._resize(workers)
        self._change(runPolicy={"suspend": False})
        self._comes_true(lambda: self.stored_status().status.is_active, _TIME_TO_RESUME)

    def abort(self, reason: str) -> None:
        self.delete()

    def open_output(self) -> tuple[Any, str]:
        raise UsageError(f"job {self.name} is an MPIJob, whose results are on its own volumes")

    def metrics(self) -> Follower:
        return Follower(io.BytesIO)

    def _lines(self, instance: str | None) -> "_PodLog":
        return _PodLog(self._api, self.name, instance or log.LAUNCHER)

    def _resize(self, size: int) -> None:
        self._change(mpiReplicaSpecs={"Worker": {"replicas": size}})

    def _has_settled(self, size: int) -> bool:
        self._require_running("scaled")
        status = self.status()
        return self._running(status) == size == sum(i.role == "worker" for i in status.instances)

    @staticmethod
    def _running(status: JobStatus) -> int:
        return sum(i.role == "worker" and i.status == "RUNNING" for i in status.instances)


class _PodLog:
    """Of the launcher, its latest pod's."""

    def __init__(self, api: Api, job: str, instance: str) -> None:
        self._api, self._job, self._instance = api, job, instance
        self._tail: int | None = None
        self._seen = ""

    def keep_last(self, count: int) -> None:
        self._tail = count

    def search(
        self,
        text: str,
        limit: int,
        before: log.Cursor | None = None,
        after: log.Cursor | None = None,
    ) -> log.Found:
        self.keep_last(_SEARCHED_LINES if text else limit)
        return log.Found([line for line in self.read() if line.holds(text)][-limit:])

    def skip(self, cursor: log.Cursor, count: int) -> log.Cursor:
        return cursor

    def read(self) -> Iterator[log.Line]:
        wanted = f"{self._job}-{self._instance}"
        pods = [
            pod
            for pod in _pods(self._api, self._job)
            if wanted in (pod["metadata"]["name"], names.owner_of(pod).get("name"))
        ]
        if not pods:
            return
        pod, query = pods[-1], dict[str, object](timestamps="true")
        if self._seen:
            query["sinceTime"] = f"{self._seen[:19]}Z"
        elif self._tail is not None:
            query["tailLines"] = self._tail
        before = self._seen
        with ignoring(400, 404):  # Its container has yet to start.
            for raw in self._api.pod_log(pod, pod["spec"]["containers"][0]["name"], **query):
                stamp, _, text = raw.decode(errors="replace").rstrip("\r\n").partition(" ")
                if stamp > before:
                    self._seen = max(self._seen, stamp)
                    yield log.Line(self._instance, "out", text)


def _pods(api: Api, job: str) -> list[Object]:
    """The launcher's first, and by age."""
    label = names.selector({names.MPI_JOB_LABEL: job})
    return sorted(
        api.list(names.POD, api.namespace, label_selector=label)["items"],
        key=lambda pod: (
            pod["metadata"]["labels"][names.MPI_ROLE_LABEL],
            pod["metadata"]["creationTimestamp"],
        ),
    )
