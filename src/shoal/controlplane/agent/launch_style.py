"""How a worker's replicas are started and shown. A stand-in for another launcher has its own."""

from shoal.common.control.messages import Output, Placement
from shoal.common.job.spec import JobSpec
from shoal.common.linux import STOP_SIGNALS


class LaunchStyle:
    stop_signals: tuple[int, ...] = STOP_SIGNALS
    grace = 10.0
    """Between asking a replica to end and killing it."""

    def prepare(
        self, spec: JobSpec, slot: int, placement: Placement, env: dict[str, str]
    ) -> tuple[str, ...]:
        """Returns the replica's command, and may change its environment."""
        return spec.command

    def show(self, slot: int, rank: int, output: Output) -> None:
        """The job's log gets it in any case."""
