"""For how long a job's checkpoints have been failing, and why."""

from shoal.common.units import format_duration
from shoal.controlplane.membership.roster import Replica


class Unsaved:
    def __init__(self) -> None:
        self._since: tuple[float, int] | None = None
        self.cause = self.message = ""
        self.is_blocked = False
        """A replica that is to stop cannot."""

    def observe(self, replicas: list[Replica], step: int, now: float) -> None:
        troubled = [r.status for r in replicas if r.holds_state and r.status.save_trouble]
        self.is_blocked = any(status.waits_to_save for status in troubled)
        if not troubled:
            self._since, self.cause, self.message = None, "", ""
            return
        began_at, first = self._since = self._since or (now, step)
        self.cause = troubled[0].save_trouble
        lasted = format_duration(now - began_at)
        self.message = f"checkpoints have failed for {lasted}, since step {first}: {self.cause}"
