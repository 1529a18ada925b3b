"""What the coordinator needs from a place to run workers."""

from typing import Protocol

from shoal.job.store import WorkerRecord


class Backend(Protocol):
    listen_host: str
    """The address on which workers reach the coordinator."""

    def check_capacity(self, workers: int) -> None:
        """Raise UsageError if the job can never have this many."""

    def start(self, index: int, attempt: int) -> None:
        """Ask for an agent. It may take any time to appear."""

    def kill(self, index: int, attempt: int) -> None:
        """End an attempt and all that it started."""

    def collect_ended(self) -> list[WorkerRecord]:
        """Attempts whose agents are gone."""

    def workers(self) -> tuple[WorkerRecord, ...]:
        """What a successor needs, to take the running workers over."""

    def node(self, index: int) -> str: ...

    async def close(self) -> None:
        """Kill every worker, and return when nothing of them is left."""
