"""Gang scheduling: a PodGroup has a scheduler start the pods that a job needs together, or none."""

import math
from collections import Counter
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from shoal.kubernetes import names
from shoal.kubernetes.names import Kind, Object, dig
from shoal.kubernetes.operator.owned_objects import OwnedObjects

_VOLCANO = "volcano"
_VOLCANO_GROUP = "scheduling.k8s.io/group-name"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"


class GangScheduler(NamedTuple):
    """Volcano, or under any other name a scheduler with the coscheduling plugin."""

    name: str

    @property
    def kind(self) -> Kind:
        return names.VOLCANO_GROUP if self.name == _VOLCANO else names.COSCHEDULING_GROUP

    def enrol(self, pod: Object, group: str) -> None:
        pod["spec"]["schedulerName"] = self.name
        place, key = (
            ("annotations", _VOLCANO_GROUP)
            if self.name == _VOLCANO
            else ("labels", _COSCHEDULING_GROUP)
        )
        pod["metadata"][place] = pod["metadata"][place] | {key: group}

    def keep_group(self, owned_objects: OwnedObjects, members: list[Object], policy: Object) -> str:
        """`members` are the pods that must start together, and `policy` is an MPIJob's
        schedulingPolicy. Returns why there can be no group."""
        name = owned_objects.name
        found = owned_objects.owned(self.kind).get(name)
        if not members:
            if found:  # It would keep its share of a queue.
                owned_objects.remove(found)
            return ""
        if found and found["spec"].get("minMember") == len(members):
            return ""
        spec = self._spec(owned_objects.job, members, policy)
        if found:
            owned_objects.patch(found, {"spec": spec})
        elif refusal := owned_objects.create(self.kind.make({"name": name}, spec=spec)):
            return f"cannot make a PodGroup of {self.kind.api_version}: {refusal}"
        return ""

    def _spec(self, job: Object, members: list[Object], policy: Object) -> Object:
        spec = {
            "minMember": len(members),
            "minResources": policy.get("minResources") or _total_requests(members),
        }
        if self.name == _VOLCANO:
            priorities = (pod["spec"].get("priorityClassName") for pod in members)
            spec["priorityClassName"] = policy.get("priorityClass") or next(
                filter(None, priorities), None
            )
            spec["queue"] = policy.get("queue") or dig(
                job, "metadata", "annotations", _VOLCANO_QUEUE
            )
        else:
            spec["scheduleTimeoutSeconds"] = policy.get("scheduleTimeoutSeconds")
        return {field: value for field, value in spec.items() if value}


def _total_requests(pods: list[Object]) -> dict[str, str]:
    """A limit with no request stands for one, as it does in a pod."""
    thousandths = Counter[str]()
    for container in (container for pod in pods for container in pod["spec"]["containers"]):
        limits, requests = (
            dig(container, "resources", k, default={}) for k in ("limits", "requests")
        )
        for resource, amount in (limits | requests).items():
            thousandths[resource] += math.ceil(parse_quantity(str(amount)) * 1000)
    return {
        resource: f"{total}m" if total % 1000 else str(total // 1000)
        for resource, total in thousandths.items()
    }
