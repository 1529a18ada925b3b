"""What a pod's status means for a job, with Kubernetes' own reason."""

from typing import Literal

from msgspec import Struct

from shoal.kubernetes.names import ATTEMPT_LABEL, Object, dig

REPORTS_FILE = "pods.json"
"""In the job's folder: the latest reports, for the coordinator."""
NO_SHOAL = "its image has no `shoal` on the PATH; install Shoal in it, with the kubernetes extra"

_ROUTINE = ("ContainerCreating", "PodInitializing")
_LONGEST_REASON = 400


class PodReport(Struct, frozen=True):
    name: str
    attempt: int
    state: Literal["waiting", "running", "leaving", "ended"]
    node: str = ""
    reason: str = ""
    """Empty if all is as usual."""


def report_on(pod: Object) -> PodReport:
    """It goes by the first container, since a sidecar may outlive that one."""
    name, node = pod["metadata"]["name"], dig(pod, "spec", "nodeName", default="")
    attempt = int(dig(pod, "metadata", "labels", ATTEMPT_LABEL, default=0))
    state, phase = main_container(pod).get("state", {}), dig(pod, "status", "phase")
    disruption = _condition(pod, "DisruptionTarget", "True")
    is_final = "terminated" in state and pod["spec"].get("restartPolicy") == "Never"
    if is_final or phase in ("Succeeded", "Failed"):
        reason = _because(pod["status"]) or disruption or _why_it_ended(state.get("terminated", {}))
        return PodReport(name, attempt, "ended", node, reason)
    if "deletionTimestamp" in pod["metadata"]:
        return PodReport(name, attempt, "leaving", node, disruption)
    if "running" in state:
        return PodReport(name, attempt, "running", node)
    return PodReport(name, attempt, "waiting", node, _why_it_waits(pod))


def main_container(pod: Object) -> Object:
    name, statuses = pod["spec"]["containers"][0]["name"], dig(pod, "status", "containerStatuses")
    return next((status for status in statuses or () if status["name"] == name), {})


def _why_it_waits(pod: Object) -> str:
    starters = dig(pod, "status", "initContainerStatuses", default=[])
    for container in [*starters, main_container(pod)]:
        waiting = dig(container, "state", "waiting", default={})
        ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
        if ended and ended["exitCode"]:
            return _why_it_ended(ended)
        if waiting and waiting.get("reason") not in _ROUTINE:
            return _because(waiting)
    return _condition(pod, "PodScheduled", "False")


def _why_it_ended(ended: Object) -> str:
    message = ended.get("message", "").strip()
    if '"shoal": executable file not found' in message:
        return NO_SHOAL
    if ended.get("reason") == "OOMKilled":
        return "OOMKilled: it went over its memory limit; raise --memory"
    if not ended.get("exitCode"):
        return ""
    last_words = message.rpartition("\n")[2].removeprefix("shoal: ")[:_LONGEST_REASON]
    return last_words or f"{ended.get('reason', 'Error')}: exit status {ended['exitCode']}"


def _condition(pod: Object, kind: str, status: str) -> str:
    conditions = dig(pod, "status", "conditions", default=[])
    return _because(next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {}))


def _because(part: Object) -> str:
    said = " ".join(part.get("message", "").split())
    return ": ".join(filter(None, (part.get("reason"), said)))[:_LONGEST_REASON]
