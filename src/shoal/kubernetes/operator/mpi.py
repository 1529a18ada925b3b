"""Serves an MPIJob: workers that run sshd, and a launcher Job whose end is the job's."""

from collections import Counter

from shoal.errors import ShoalError
from shoal.kubernetes import names
from shoal.kubernetes.elastic_job import seconds
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.operator import mpi_objects as objects
from shoal.kubernetes.operator.owned_objects import OwnedObjects, timestamp, with_condition
from shoal.kubernetes.operator.pod_groups import GangScheduler
from shoal.kubernetes.pods import report_on

_THIS_OPERATOR = "kubeflow.org/mpi-operator"
_HEAD_START = 15.0
"""For the workers, if the job does not say: an mpirun that comes before them fails."""
_COUNTED = {"Running": "active", "Succeeded": "succeeded", "Failed": "failed"}
_NO_GANGS = "its schedulingPolicy has no effect, as the operator runs without --gang-scheduling"


def reconcile(
    owned_objects: OwnedObjects, now: float, scheduler: GangScheduler | None = None
) -> None:
    if dig(owned_objects.job, "spec", "runPolicy", "managedBy") in (None, _THIS_OPERATOR):
        _Round(owned_objects, now, scheduler).run()


class _Round:
    def __init__(
        self, owned_objects: OwnedObjects, now: float, scheduler: GangScheduler | None
    ) -> None:
        self._owned_objects, self._job, self._now = owned_objects, owned_objects.job, now
        self._scheduler = scheduler
        self._policy = self._job["spec"].get("runPolicy", {})
        self._status = self._job.get("status", {})
        self._conditions: list[Object] = self._status.get("conditions", [])
        self._launcher = owned_objects.owned(names.BATCH_JOB).get(f"{owned_objects.name}-launcher")
        self._pods = owned_objects.owned(names.POD)
        self._workers = {
            name: pod
            for name, pod in self._pods.items()
            if pod["metadata"]["labels"].get(names.MPI_ROLE_LABEL) == "worker"
        }
        self._wanted = [
            objects.worker_name(self._job, index)
            for index in range(objects.worker_count(self._job))
        ]

    def run(self) -> None:
        for pod in self._workers.values():
            self._owned_objects.free_the_name(pod, self._now)
        if "completionTime" in self._status:
            self._clean_up()
            return
        self._set("Created", True, "MPIJobCreated", "the job was created")
        is_suspended, refusal = self._policy.get("suspend", False), ""
        reason = "MPIJobSuspended" if is_suspended else "MPIJobResumed"
        self._set("Suspended", is_suspended, reason, f"the job was {reason[6:].lower()}")
        if ending := self._ending():
            self._set("Running", False, ending[1], ending[2])
            self._set(ending[0], True, ending[1], ending[2])
        else:
            try:
                refusal = self._provide(is_suspended)
            except ShoalError as error:
                refusal = str(error).removeprefix("Kubernetes: ")
            self._notice_running(is_suspended)
        counts = self._counts()
        reasons = (f"{r.name}: {r.reason}" for r in map(report_on, self._pods.values()) if r.reason)
        is_ignored = self._policy.get("schedulingPolicy") and not self._scheduler
        holding = [c["type"] for c in self._conditions if c["status"] == "True"]
        self._owned_objects.set_status(
            conditions=self._conditions,
            phase=holding[-1],
            message=refusal or next(reasons, _NO_GANGS if is_ignored else ""),
            replicaStatuses=counts,
            replicas=counts["Worker"]["active"],
            selector=names.selector(objects.labels(self._job, "worker")),
            startTime=None if is_suspended else self._status.get("startTime", timestamp(self._now)),
            completionTime=timestamp(self._now) if ending else None,
        )
        for condition in self._conditions:
            if condition not in self._status.get("conditions", ()):
                is_warning = condition["type"] == "Failed"
                self._owned_objects.announce(
                    condition["reason"], condition["message"], self._now, is_warning=is_warning
                )

    def _ending(self) -> tuple[str, str, str] | None:
        for condition in dig(self._launcher, "status", "conditions", default=[]):
            if condition["status"] == "True" and condition["type"] == "Complete":
                return "Succeeded", "MPIJobSucceeded", "the launcher succeeded"
            if condition["status"] == "True" and condition["type"] == "Failed":
                return "Failed", condition["reason"], condition["message"]
        for name, pod in self._workers.items():
            if pod["status"].get("reason") == "Evicted":
                return "Failed", "MPIJobEvicted", f"{name} was evicted"
        return None

    def _provide(self, is_suspended: bool) -> str:
        """Returns why something could not be made."""
        owned_objects, job = self._owned_objects, self._job
        running = [name for name in self._wanted if _is_running(self._workers.get(name))]
        owned_objects.ensure(objects.service(job))
        owned_objects.ensure(objects.ssh_secret(job))
        owned_objects.ensure(objects.host_files(job, running), is_kept_current=True)
        for name, pod in self._workers.items():
            if is_suspended or name not in self._wanted:
                owned_objects.remove(pod)
        if self._launcher and self._launcher["spec"].get("suspend", False) != is_suspended:
            if not is_suspended and objects.is_outdated(self._launcher, job):
                owned_objects.remove(self._launcher)  # A Job that has started keeps its template.
            else:
                owned_objects.patch(self._launcher, {"spec": {"suspend": is_suspended}})
        if why := self._keep_group(is_needed=not is_suspended):
            return why
        for index, name in enumerate(() if is_suspended else self._wanted):
            if name not in self._workers:
                self._enrol(pod := objects.worker_pod(job, index))
                if why := owned_objects.create(pod):
                    return why
        policy, since = job["spec"].get("launcherCreationPolicy"), self._status.get("startTime")
        is_early = not is_suspended and (not since or self._now < seconds(since) + _HEAD_START)
        waits = policy == "WaitForWorkersReady" or (
            policy is None and is_early and not self._scheduler
        )
        are_ready = all(_is_ready(self._workers.get(name)) for name in self._wanted)
        if self._launcher or (waits and not are_ready) or self._has_ended_meanwhile():
            return ""
        launcher = objects.launcher_job(job)
        self._enrol(launcher["spec"]["template"])
        return owned_objects.create(launcher)

    def _enrol(self, pod: Object) -> None:
        if self._scheduler:
            self._scheduler.enrol(pod, self._owned_objects.name)

    def _keep_group(self, *, is_needed: bool) -> str:
        if self._scheduler is None:
            return ""
        policy = self._policy.get("schedulingPolicy", {})
        members = objects.gang(self._job)[: policy.get("minAvailable") or None] if is_needed else []
        return self._scheduler.keep_group(self._owned_objects, members, policy)

    def _has_ended_meanwhile(self) -> bool:
        """The watch may lag, and a launcher must never run again for that."""
        fresh = self._owned_objects.look_up(names.MPI_JOB, self._owned_objects.name)
        return "completionTime" in dig(fresh, "status", default={})

    def _notice_running(self, is_suspended: bool) -> None:
        if is_suspended:
            self._set("Running", False, "MPIJobSuspended", "the job was suspended")
        elif sum(map(_is_running, self._pods.values())) > len(self._wanted):
            self._set("Running", True, "MPIJobRunning", "the launcher and all workers are running")

    def _counts(self) -> Object:
        phases = Counter(pod["status"]["phase"] for pod in self._workers.values())
        return {
            "Launcher": {k: dig(self._launcher, "status", k, default=0) for k in _COUNTED.values()},
            "Worker": {key: phases[phase] for phase, key in _COUNTED.items()},
        }

    def _clean_up(self) -> None:
        policy, owned_objects = self._policy.get("cleanPodPolicy", "None"), self._owned_objects
        self._keep_group(is_needed=False)
        for pod in self._workers.values():
            is_live = pod["status"]["phase"] in ("Pending", "Running")
            if policy == "All" or (policy == "Running" and is_live):
                owned_objects.remove(pod)
        ttl, age = (
            self._policy.get("ttlSecondsAfterFinished"),
            self._now - seconds(self._status["completionTime"]),
        )
        if self._launcher and ttl is not None and age >= ttl:
            owned_objects.remove(self._launcher)
        elif dig(self._launcher, "status", "active") and self._launcher:  # A worker was evicted.
            owned_objects.patch(self._launcher, {"spec": {"suspend": True}})
        workers = self._counts()["Worker"]
        counts = self._status["replicaStatuses"] | {"Worker": workers}
        owned_objects.set_status(replicaStatuses=counts, replicas=workers["active"])

    def _set(self, kind: str, holds: bool, reason: str, message: str) -> None:
        self._conditions = with_condition(self._conditions, kind, holds, reason, message, self._now)


def _is_running(pod: Object | None) -> bool:
    return pod is not None and report_on(pod).state == "running"


def _is_ready(pod: Object | None) -> bool:
    conditions = dig(pod, "status", "conditions", default=[])
    return _is_running(pod) and any(
        (c["type"], c["status"]) == ("Ready", "True") for c in conditions
    )
