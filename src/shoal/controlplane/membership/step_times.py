"""Where each replica's recent steps went."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import astuple

from shoal.common.control.messages import ProgressReport
from shoal.common.job.status import StepTime
from shoal.controlplane.membership.roster import Replica

_WINDOW = 10.0


class StepTimes:
    def __init__(self) -> None:
        self._readings: dict[Replica, deque[ProgressReport]] = {}

    def observe(self, members: Sequence[Replica]) -> list[StepTime]:
        """Over the last ten seconds, or one step. Empty until every member has been measured."""
        if list(self._readings) != list(members):
            self._readings = {member: deque() for member in members}
        for member, readings in self._readings.items():
            report = member.progress
            # A group's first step holds the pause and the newcomers' warming up.
            is_warm = report.steps_done and report.step > member.status.step
            if is_warm and (not readings or report.steps_done > readings[-1].steps_done):
                readings.append(report)
            while len(readings) > 2 and report.clock - readings[1].clock > _WINDOW:
                readings.popleft()
        if any(len(readings) < 2 for readings in self._readings.values()):
            return []
        in_order = sorted(members, key=lambda member: (member.worker.index, member.slot))
        return [_average(m, self._readings[m][0], self._readings[m][-1]) for m in in_order]


def _average(replica: Replica, first: ProgressReport, last: ProgressReport) -> StepTime:
    name = replica.worker.name + f"/{replica.slot}" * (replica.worker.slots > 1)
    steps = last.steps_done - first.steps_done
    pairs = zip(astuple(first.spent), astuple(last.spent), strict=True)
    return StepTime(name, *(round((after - before) / steps, 6) for before, after in pairs))
