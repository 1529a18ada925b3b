"""Gives an ElasticJob a launcher pod, and a pod for each worker that the launcher asks for."""

import msgspec
from msgspec.structs import replace

from shoal.common.job.status import JobStatus, State
from shoal.common.job.term import WorkerRecord
from shoal.errors import ShoalError
from shoal.kubernetes import names, storage
from shoal.kubernetes.elastic_job import ResourceStatus, status_of
from shoal.kubernetes.names import Object, dig
from shoal.kubernetes.operator import elastic_objects as objects
from shoal.kubernetes.operator.owned_objects import OwnedObjects, with_condition
from shoal.kubernetes.operator.pod_groups import GangScheduler
from shoal.kubernetes.pods import NO_SHOAL, PodReport, main_container, report_on

_BAD_INPUT = 2
_TRIES_TO_START = 3
_GRACE_OF_THE_DISMISSED = 1
_EVENT_LIFE = 1800.0
"""Less than a cluster keeps them, so a restarted operator does not post old ones anew."""


def reconcile(
    owned_objects: OwnedObjects, now: float, scheduler: GangScheduler | None = None
) -> None:
    job, pods = owned_objects.job, owned_objects.owned(names.POD)
    resource_status, launcher = (
        ResourceStatus.of(job),
        pods.pop(f"{owned_objects.name}-launcher", None),
    )
    failure = resource_status.failure or (
        _why_hopeless(launcher) if launcher and not resource_status.job else ""
    )
    if failure:
        report = resource_status.launcher
        if launcher:
            owned_objects.remove(launcher)
    else:
        report = _keep_launcher(owned_objects, launcher, now)
    reports = _keep_workers(owned_objects, resource_status, pods, now, scheduler)
    own = msgspec.to_builtins({"launcher": report, "pods": reports, "failure": failure})
    status = status_of(job | {"status": job.get("status", {}) | own})
    owned_objects.set_status(
        **own,
        phase=status.status.value,
        conditions=_conditions(dig(job, "status", "conditions", default=[]), status, now),
        replicas=sum(i.role == "worker" and i.status == "RUNNING" for i in status.instances),
        selector=names.selector(objects.labels(job, "worker")),
    )
    for event in status.events:
        if now - event.time < _EVENT_LIFE:
            is_warning = event.message.startswith("warning")
            owned_objects.announce("Training", event.message, event.time, is_warning=is_warning)
    ttl, is_over = job["spec"].get("ttlSecondsAfterFinished"), status.status is not State.SUSPENDED
    if ttl is not None and is_over and status.ended_at and now > status.ended_at + ttl:
        owned_objects.remove(job)


def _keep_launcher(owned_objects: OwnedObjects, pod: Object | None, now: float) -> PodReport:
    if pod is None:
        try:
            reason = owned_objects.create(_prepare_launcher(owned_objects))
        except ShoalError as error:
            reason = str(error).removeprefix("Kubernetes: ")
        return PodReport(f"{owned_objects.name}-launcher", 0, "waiting", reason=reason)
    owned_objects.memory.ensured.clear()  # So that a new pod's needs are looked at anew.
    if (report := report_on(pod)).state == "ended":
        owned_objects.remove(pod)
    owned_objects.free_the_name(pod, now)
    return report


def _prepare_launcher(owned_objects: OwnedObjects) -> Object:
    job, usual = owned_objects.job, owned_objects.look_up(names.ACCOUNT, "default")
    for fixture in objects.fixtures(job, dig(usual, "imagePullSecrets", default=[])):
        owned_objects.ensure(fixture)
    claim = storage.claim(job)
    if "storage" in job["spec"]:
        has_claim = not storage.is_declined(job)
    else:  # With no default class, a claim would wait for ever.
        found = owned_objects.look_up(names.CLAIM, claim["metadata"]["name"])
        has_claim = bool(found or owned_objects.try_out(claim)["spec"].get("storageClassName"))
    if has_claim:
        owned_objects.ensure(claim)
    return objects.launcher_pod(job, has_claim=has_claim)


def _why_hopeless(launcher: Object) -> str:
    container = main_container(launcher)
    ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    reason = report_on(launcher).reason
    if not ended or not reason:
        return ""
    is_certain = reason == NO_SHOAL or ended["exitCode"] == _BAD_INPUT
    return reason if is_certain or container["restartCount"] >= _TRIES_TO_START else ""


def _keep_workers(
    owned_objects: OwnedObjects,
    resource_status: ResourceStatus,
    pods: dict[str, Object],
    now: float,
    scheduler: GangScheduler | None,
) -> list[PodReport]:
    wanted = resource_status.roster[: 2 * owned_objects.job["spec"]["maxWorkers"]]
    attempts = {worker.attempt for worker in wanted}
    reports = {report.attempt: report for report in map(report_on, pods.values())}
    for attempt, report in reports.items():
        if attempt not in attempts:  # The job has let it go, or given it up for dead.
            owned_objects.remove(pods[report.name], gracePeriodSeconds=_GRACE_OF_THE_DISMISSED)
        owned_objects.free_the_name(pods[report.name], now)
    earlier = {r.attempt: r for r in resource_status.pods if r.attempt in attempts and r.node}
    gone = earlier | owned_objects.memory.last_seen
    reports = {
        attempt: replace(report, state="ended") for attempt, report in gone.items()
    } | reports
    refusal = ""
    if scheduler:
        refusal = scheduler.keep_group(owned_objects, _gang(owned_objects.job, resource_status), {})
    for worker in (worker for worker in wanted if worker.attempt not in reports):
        report = reports[worker.attempt] = _start(owned_objects, worker, pods, refusal, scheduler)
        refusal = report.reason
    return sorted(reports.values(), key=lambda report: report.attempt)


def _gang(job: Object, resource_status: ResourceStatus) -> list[Object]:
    """As many pods as the job needs to train. The launcher is not one: it asks for the others."""
    kept = resource_status.kept.workers if resource_status.kept else 1
    size = min(max(job["spec"].get("minWorkers", 1), kept), len(resource_status.roster))
    return [objects.worker_pod(job, WorkerRecord(0, 0))] * size


def _start(
    owned_objects: OwnedObjects,
    worker: WorkerRecord,
    pods: dict[str, Object],
    refusal: str,
    scheduler: GangScheduler | None,
) -> PodReport:
    """An attempt runs once. After one refusal, the rest of this round would get the same."""
    name = f"{owned_objects.name}-worker-{worker.index}"
    if worker.process:
        return PodReport(name, worker.attempt, "ended")
    if name not in pods and not refusal:
        pod = objects.worker_pod(owned_objects.job, worker)
        if scheduler:
            scheduler.enrol(pod, owned_objects.name)
        refusal = owned_objects.create(pod)
    return PodReport(name, worker.attempt, "waiting", reason=refusal)


def _conditions(conditions: list[Object], status: JobStatus, now: float) -> list[Object]:
    state = State.RUNNING if status.status is State.SCALING else status.status
    conditions = with_condition(conditions, "Created", True, "Created", "", now)
    kinds = State.RUNNING, State.SUSPENDED, State.SUCCEEDED, State.FAILED
    for kind in sorted(kinds, key=lambda kind: kind is state):
        conditions = with_condition(
            conditions, kind.title(), kind is state, state.title(), status.message, now
        )
    return conditions
