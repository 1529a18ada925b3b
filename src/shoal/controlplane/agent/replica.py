"""A replica as its agent reports it: one process, or the several that shard one model.

Those live and die together, so the coordinator need not know that there are several.
"""

from msgspec.structs import replace

from shoal.common.control.messages import Assignment, Phase, ReplicaReport, ReplicaStatus
from shoal.controlplane.agent.process import ReplicaProcess
from shoal.errors import EXIT_DEPARTED


class Replica:
    def __init__(self, launch: int, processes: list[ReplicaProcess]) -> None:
        self.launch, self.processes = launch, processes
        self._troubled: dict[ReplicaProcess, None] = {}
        """Those that have left or failed, the first one first."""
        self._killed: set[ReplicaProcess] = set()
        self._are_introduced = len(processes) == 1

    def assign(self, assignment: Assignment | None) -> None:
        for process in self.processes:
            process.assign(assignment)

    def stop(self, grace: float) -> None:
        for process in self.processes:
            process.stop(grace)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def on_change(self) -> None:
        """Of any of its processes."""
        if not self._are_introduced and all(p.status and p.status.port for p in self.processes):
            self._are_introduced = True
            for process in self.processes:
                process.introduce(self.processes[0])
        for process in self.processes:
            if (process.exit and process.exit.code) or _status_of(process).phase is Phase.GONE:
                self._troubled.setdefault(process)
        if any(p.exit and p.exit.code not in (0, EXIT_DEPARTED) for p in self.processes):
            for process in (p for p in self.processes if not p.exit and p not in self._killed):
                self._killed.add(process)
                process.kill()

    def report(self) -> ReplicaReport:
        first = replace(self.processes[0].report(), launch=self.launch)
        if len(self.processes) == 1:
            return first
        status = first.status and replace(
            first.status,
            wants_to_leave=any(_status_of(p).wants_to_leave for p in self.processes),
        )
        has_ended = all(process.exit for process in self.processes)
        if not self._troubled:
            return replace(first, status=status, exit=first.exit if has_ended else None)
        cause = min(self._troubled, key=self._blame_order)
        own = _status_of(cause)
        if status:
            phase = status.phase
            if own.phase is Phase.GONE:
                phase = own.phase
            elif has_ended:  # It died. The others' leaving would read as a planned exit.
                phase = Phase.STALLED
            obsolete = status.obsolete or own.obsolete
            status = replace(status, phase=phase, failure=own.failure, obsolete=obsolete)
        micro_batch = cause.report().progress.micro_batch
        return replace(
            first,
            status=status or cause.status,
            progress=replace(first.progress, micro_batch=micro_batch),
            exit=cause.exit if has_ended else None,
        )

    def _blame_order(self, process: ReplicaProcess) -> int:
        """The lowest is the likeliest cause. One that dies makes the others fail, and they may say
        so before its own end is seen."""
        status = _status_of(process)
        if status.failure:
            return 2 if status.failure.is_an_effect else 1
        if status.phase is Phase.GONE:
            return 1
        return 3 if process in self._killed else 0


def _status_of(process: ReplicaProcess) -> ReplicaStatus:
    return process.status or ReplicaStatus()
