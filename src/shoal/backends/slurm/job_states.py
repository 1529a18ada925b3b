"""What the state of a worker's Slurm job means for it. A pure decision."""

import math

from shoal.backends.base import Cancelled, Ended, Expiring, News, Recalled, Refill
from shoal.backends.slurm.commands import QueuedJob
from shoal.common.job.term import WorkerRecord

_LONGEST_MARGIN = 300.0


def relief_lead(time_limit: float) -> float:
    """How long before its limit a job's successor is queued."""
    return max(time_limit / 4, min(time_limit / 2, 2 * _LONGEST_MARGIN))


def leaving_margin(time_limit: float) -> float:
    """How long before its limit a worker leaves, which must do for a step and a checkpoint."""
    return min(time_limit / 6, _LONGEST_MARGIN)


def next_deadline(job: QueuedJob) -> float:
    """Seconds until there is something to do about the job's time limit."""
    if job.state != "RUNNING" or math.isinf(job.time_limit):
        return math.inf
    marks = (relief_lead(job.time_limit), leaving_margin(job.time_limit))
    return min((job.time_left - mark for mark in marks if job.time_left > mark), default=math.inf)


def judge(
    worker: WorkerRecord, job: QueuedJob | None, last_words: str = "", *, is_missing: bool = False
) -> list[News]:
    """For a worker that the job still counts on. `job` is None if Slurm has forgotten it."""
    name = f"Slurm job {worker.allocation}"
    words = f" ({last_words})" if last_words else ""
    if job and job.state == "CANCELLED" and not job.was_preempted:
        return [Cancelled(worker)]
    if job is None or job.has_ended:
        how = f"{name} ended" + (f" as {job.state}" if job else "")
        return [Ended(worker, f"is gone: {how}{words}")]
    if is_missing:
        return [Ended(worker, f"never started, though the rest of {name} did{words}")]
    if job.is_waiting and worker.process:
        return [Ended(worker, f"is gone: {name} was requeued")]
    news: list[News] = []
    if job.state == "RUNNING" and not math.isinf(job.time_limit) and not job.was_preempted:
        if job.time_left <= relief_lead(job.time_limit):
            news += [Expiring(worker), Refill()]
        if job.time_left <= leaving_margin(job.time_limit):
            news.append(Recalled(worker, "left ahead of its time limit"))
    return news


def was_cancelled(job: QueuedJob | None, restarts: int | None = None) -> bool:
    """For a job whose worker got a signal. While it is COMPLETING, Slurm does not show why.

    A job that comes back by itself after `scancel` would be a menace, so then it counts as
    cancelled, until it turns out otherwise. Only a requeue shows at once, as a rise from the
    `restarts` that the job had while it ran.
    """
    if job is None or job.was_preempted or job.time_left <= 0:
        return False
    if restarts is not None and job.restarts > restarts:
        return False
    return job.state in ("COMPLETING", "CANCELLED")
