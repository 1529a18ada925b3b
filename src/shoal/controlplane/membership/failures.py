"""When deaths add up to a failed job, and what to tell its owner."""

import re
import signal
from collections import Counter
from dataclasses import dataclass

from shoal.common.control.messages import Exit, Failure, MicroBatchId
from shoal.common.job.status import State
from shoal.common.units import plural
from shoal.controlplane.membership.actions import Finish
from shoal.errors import EXIT_DEPARTED

_OWN_EXIT_CODES = (2, EXIT_DEPARTED)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?:: |$)")
_RANK_MARK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
"""torch.distributed puts it before each line of a traceback."""
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Death:
    worker: str
    exit: Exit | None = None
    """None if the agent died."""
    failure: Failure | None = None
    micro_batch: MicroBatchId | None = None
    explanation: str = ""
    """What is known of an agent's end."""

    @property
    def cause(self) -> str:
        if self.failure:
            message = self.failure.message
            # As with TensorFlow's "Graph execution error:", which only announces the cause.
            rest = gist(self.failure.traceback)[-1:] if message.endswith(":") else []
            return " ".join(["raised", message, *(r for r in rest if not r.endswith(message))])
        if self.exit is None:
            return self.explanation or "died: its agent was killed or crashed"
        if self.exit.stuck:
            return f"made no progress for --step-timeout while {self.exit.stuck}"
        if self.exit.is_out_of_memory:
            return "ran out of memory (OOMKilled)"
        if self.exit.code < 0:
            return f"was killed by {_signal_name(-self.exit.code)}"
        said = " ... ".join(gist(self.exit.stderr_tail))
        return f"exited with status {self.exit.code}" + (f" ({said})" if said else "")


class Failures:
    """The deaths since the job last got further than it had ever been."""

    def __init__(self) -> None:
        self._deaths: list[Death] = []
        self._since_progress = 0
        """Recoveries since the job last got further."""
        self.recoveries = 0
        """Recoveries in all. Replicas that die before the job has regrouped share one."""

    def forget(self) -> None:
        self._deaths.clear()
        self._since_progress = 0

    def record(self, death: Death, after: int) -> None:
        """The victim had started or joined `after` that many recoveries."""
        self._deaths.append(death)
        if after == self.recoveries or self._since_progress == 0:
            self.recoveries += 1
            self._since_progress += 1

    @property
    def suspect(self) -> MicroBatchId | None:
        """A micro-batch that has killed twice."""
        sites = Counter(death.micro_batch for death in self._deaths if death.micro_batch)
        return next((micro_batch for micro_batch, deaths in sites.items() if deaths >= 2), None)

    def verdict(self, max_restarts: int, flag: str, *, state_survives: bool) -> Finish | None:
        if self._since_progress > max_restarts:
            restarts = plural(max_restarts, "restart")
            reason = f"gave up after {restarts} without progress ({flag})"
            return self.finish(reason if max_restarts else "no restart is allowed")
        origins = {death.failure and death.failure.origin for death in self._deaths}
        workers = {death.worker for death in self._deaths}
        if not state_survives and len(workers) > 1 and len(origins) == 1 and None not in origins:
            return self.finish("every replica raised the same error")
        return None

    def finish(self, reason: str) -> Finish:
        if not self._deaths:
            return Finish(State.FAILED, 1, reason)
        first = next((death for death in self._deaths if death.failure), self._deaths[0])
        message = f"{reason}: {first.worker} {first.cause}"
        if micro_batch := self.suspect:
            more = micro_batch.size - len(micro_batch.samples)
            message += (
                f"\nmicro-batch {micro_batch.index} of step {micro_batch.step} ended each "
                f"replica that took it; check samples {', '.join(map(str, micro_batch.samples))}"
                + (f" and {more} more" if more else "")
            )
        code = first.exit.code if first.exit else 1
        stderr_tail = first.exit.stderr_tail if first.exit else ""
        return Finish(
            State.FAILED,
            job_exit_code(code),
            message,
            first.failure.traceback if first.failure else stderr_tail,
        )


def job_exit_code(code: int) -> int:
    """A failed process's own, unless that would be taken for one of Shoal's."""
    return code if code > 0 and code not in _OWN_EXIT_CODES else 1


def gist(output: str) -> list[str]:
    """The last exception's first line, and the last line that is no mere continuation."""
    lines = [line for line in _RANK_MARK.sub("", output).split("\n") if line.strip()]
    heads = [line for line in lines if not line[0].isspace()] or lines
    chosen = [*filter(_EXCEPTION.match, heads)][-1:] + heads[-1:]
    return [line.strip()[:_LONGEST_LINE] for line in dict.fromkeys(chosen)]


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
