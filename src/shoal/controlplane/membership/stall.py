"""Notices that a job takes no steps, and says who holds it up."""

from shoal.common.units import format_duration
from shoal.controlplane.membership.roster import Contact, Replica, Worker, name_some

_LONGEST_PATIENCE = 30.0
_SHORTEST_DELAY = 1.0
_UNTIMED = "saving a checkpoint or running the script outside its loop"


class Stall:
    def __init__(self, step_timeout: float) -> None:
        # It is told well before the replica is replaced.
        self._patience = min(_LONGEST_PATIENCE, step_timeout / 10)
        self._step: int | None = None
        self._since = self._last_gap = 0.0
        self._is_told = False
        self.message = ""
        self.awaited: dict[Worker, str] = {}
        """What each is doing."""
        self.is_overdue = False
        """The step has taken far longer than the last, so the replicas' paces are out of date."""

    def observe(self, step: int, members: list[Replica], now: float) -> str | None:
        """`members` is empty while no step is to be expected. Returns an event, once per stall."""
        if step != self._step or not members:
            self._last_gap = now - self._since if members and self._step is not None else 0.0
            self._step, self._since, self._is_told = step if members else None, now, False
        lasted = now - self._since
        self.is_overdue = lasted > max(2 * self._last_gap, _SHORTEST_DELAY)
        self.message, self.awaited = "", {}
        if lasted < self._patience:
            return None
        self.awaited = {m.worker: doing for m in members if (doing := _what_keeps(m))}
        self.message = f"no step for {format_duration(lasted)}; {self._reason()}"
        # A job whose steps are all long would fill its events with them.
        if self._is_told or not self.is_overdue:
            return None
        self._is_told = True
        return self.message

    def _reason(self) -> str:
        by_doing: dict[str, list[Worker]] = {}
        for worker, doing in self.awaited.items():
            by_doing.setdefault(doing, []).append(worker)
        parts = [f"{name_some(workers)} ({doing})" for doing, workers in by_doing.items()]
        return f"waiting for {', '.join(parts) or 'an exchange between the replicas'}"


def _what_keeps(replica: Replica) -> str:
    progress = replica.progress
    if replica.worker.contact is Contact.SILENT:
        return "silent"
    if progress.waits:
        return ""
    if not replica.status.has_checkpoints:
        return "outside any collective"
    return progress.activity or _UNTIMED
