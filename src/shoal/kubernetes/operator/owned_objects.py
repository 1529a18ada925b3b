"""One job and the objects that it owns: all that a reconciler may look at or change."""

import contextlib
import copy
import hashlib
import logging
import time
from dataclasses import dataclass, field

from shoal.errors import ShoalError
from shoal.kubernetes import names
from shoal.kubernetes.api import Api, ApiError, ignoring
from shoal.kubernetes.elastic_job import seconds
from shoal.kubernetes.names import KINDS, Kind, Object
from shoal.kubernetes.pods import PodReport, report_on

_REMEMBERED_PODS = 50
_OVERDUE = 10.0
_LONGEST_EVENT = 1000
_log = logging.getLogger(__name__)


@dataclass
class Memory:
    """Saves requests, and keeps what a pod showed as it went. Losing it does no harm."""

    ensured: dict[tuple[str, str], Object] = field(default_factory=dict)
    announced: set[str] = field(default_factory=set)
    last_seen: dict[int, PodReport] = field(default_factory=dict)
    complaint: str = ""

    def on_pod(self, pod: Object) -> None:
        report = report_on(pod)
        if report.attempt and report.node and report.state in ("leaving", "ended"):
            latest = [*self.last_seen.items(), (report.attempt, report)]
            self.last_seen = dict(latest[-_REMEMBERED_PODS:])


class OwnedObjects:
    def __init__(self, api: Api, job: Object, children: list[Object], memory: Memory) -> None:
        self._api, self._children = api, children
        self.job, self.memory = job, memory
        self.name, self.namespace = job["metadata"]["name"], job["metadata"]["namespace"]

    def owned(self, kind: Kind) -> dict[str, Object]:
        """Of the kinds that are watched."""
        return {c["metadata"]["name"]: c for c in self._children if c["kind"] == kind.name}

    def look_up(self, kind: Kind, name: str) -> Object | None:
        return self._api.get(kind, name, self.namespace)

    def ensure(self, body: Object, *, is_kept_current: bool = False) -> None:
        """For a kind that is not watched. Another owner's object of that name is never touched."""
        key = body["kind"], body["metadata"]["name"]
        known = self.memory.ensured.get(key)
        if known is not None and (known == body or not is_kept_current):
            return
        found = self.look_up(KINDS[body["apiVersion"], key[0]], key[1])
        if found is None:
            self._api.create(self._adopted(body))
        elif not self._owns(found):
            raise ShoalError(f"the {key[0]} {key[1]} exists, and is not this job's")
        elif is_kept_current:
            self._api.patch(found, body)
        self.memory.ensured[key] = body

    def create(self, body: Object) -> str:
        """For a kind that is watched. Returns why it was refused, as by a quota."""
        try:
            self._api.create(self._adopted(body))
        except ApiError as error:
            kind, name = KINDS[body["apiVersion"], body["kind"]], body["metadata"]["name"]
            if error.code == 409 and (
                (found := self.look_up(kind, name)) is None or self._owns(found)
            ):
                return ""  # The watch has yet to show it.
            if not 400 <= error.code < 500:
                raise
            return str(error).removeprefix("Kubernetes: ")
        return ""

    def try_out(self, body: Object) -> Object:
        """What it would be, with the cluster's defaults."""
        return self._api.create(self._adopted(body), dry_run="All")

    def patch(self, child: Object, changes: Object) -> None:
        self._api.patch(child, changes)

    def remove(self, child: Object, **options: object) -> None:
        if "deletionTimestamp" not in child["metadata"]:
            self._api.delete(child, propagationPolicy="Background", **options)

    def free_the_name(self, pod: Object, now: float) -> None:
        """A pod on a lost node never finishes ending."""
        due = pod["metadata"].get("deletionTimestamp")
        if due and now > seconds(due) + _OVERDUE:
            self._api.delete(pod, gracePeriodSeconds=0)

    def set_status(self, **fields: object) -> None:
        current = self.job.get("status", {})
        if changes := {key: value for key, value in fields.items() if current.get(key) != value}:
            with ignoring(404):
                self._api.patch(self.job, {"status": changes}, "status")

    def announce(self, reason: str, message: str, when: float, *, is_warning: bool) -> None:
        """Once, since its name follows from what it says."""
        digest = hashlib.sha256(f"{self.job['metadata']['uid']}{when}{message}".encode())
        if (name := f"{self.name}.{digest.hexdigest()[:16]}") in self.memory.announced:
            return
        subject = {key: self.job[key] for key in ("apiVersion", "kind")}
        subject |= {key: self.job["metadata"][key] for key in ("name", "namespace", "uid")}
        event = names.EVENT.make(
            {"name": name, "namespace": self.namespace},
            involvedObject=subject,
            type="Warning" if is_warning else "Normal",
            reason=reason,
            message=message[:_LONGEST_EVENT],
            source={"component": "shoal-operator"},
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp(when)),
        )
        with ignoring(403, 409):
            self._api.create(event)
        self.memory.announced.add(name)

    def complain(self, message: str) -> None:
        if message != self.memory.complaint:
            self.memory.complaint = message
            _log.warning("%s/%s: %s", self.namespace, self.name, message)
            with contextlib.suppress(ShoalError):
                self.announce("ReconcileFailed", message, time.time(), is_warning=True)

    def _owns(self, child: Object) -> bool:
        return bool(names.owner_of(child).get("uid") == self.job["metadata"]["uid"])

    def _adopted(self, body: Object) -> Object:
        body = copy.deepcopy(body)
        labels = body["metadata"].get("labels", {}) | {
            names.OWNER_LABEL: self.job["metadata"]["uid"]
        }
        owners = [names.owner_reference(self.job)]
        body["metadata"] |= {
            "namespace": self.namespace,
            "labels": labels,
            "ownerReferences": owners,
        }
        return body


def timestamp(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


def with_condition(
    conditions: list[Object], kind: str, holds: bool, reason: str, message: str, now: float
) -> list[Object]:
    """One that has never held is left out. The latest to change comes last, as kubectl users and
    Kubeflow's clients expect."""
    old = next((condition for condition in conditions if condition["type"] == kind), None)
    if holds == (old is not None and old["status"] == "True"):
        return conditions
    new = {"type": kind, "status": str(holds), "reason": reason, "message": message}
    new |= dict.fromkeys(("lastTransitionTime", "lastUpdateTime"), timestamp(now))
    return [*(condition for condition in conditions if condition is not old), new]
