"""Workers as jobs in Slurm's queue.

A running Slurm job cannot grow, so the minimum is one job and each further worker another. The
coordinator runs inside one of them, and queues what is to come after it.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from typing import Any

from msgspec.structs import replace

from shoal.backends.base import Backend, Cancelled, Ended, Expiring, Refill, Reinstated
from shoal.backends.slurm import commands, job_states, login_node
from shoal.backends.slurm.commands import BusyError, QueuedJob
from shoal.backends.slurm.scripts import batch_job, job_name
from shoal.common.control.waiting import wait_for_event
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder, JobRecord
from shoal.common.job.term import Term, WorkerRecord
from shoal.errors import ShoalError

_SHORTEST_INTERVAL = 2.0
_LONGEST_INTERVAL = 60.0
"""Each squeue that is not prompted by a change comes twice as late as the one before."""
_TIME_TO_FOLLOW = 600.0
"""For a task to call the coordinator, once another of its Slurm job has. It may pull an image."""
_TIME_TO_CANCEL = 20.0
"""The coordinator has yet to record the result, and its own Slurm job is ending."""


class QueueBackend(Backend):
    """One task makes all calls to Slurm, one at a time."""

    outlives_its_host = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._jobs: dict[str, QueuedJob] = {}
        self._signalled: list[WorkerRecord] = []
        self._interrupted: Counter[str] = Counter()
        """How many workers seemed cancelled with each job that has yet to show how it ended."""
        self._restarts: dict[str, int] = {}
        """Of each job, before it began to end."""
        self._seen: set[str] = set()
        self._behind_since: dict[int, float] = {}
        """By attempt, when its Slurm job was first seen to run without it."""
        self._strays: set[str] = set()
        self._in_doubt: list[WorkerRecord] = []
        """Those of an sbatch that got no answer, and may have been accepted."""
        self._has_work = asyncio.Event()
        self._is_working = False
        self._news += [*(Expiring(w) for w in self.workers() if w.is_expiring), Refill()]
        self._clerk = asyncio.create_task(self._keep_up())

    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        login_node.check(record)

    @classmethod
    def notes(cls, spec: JobSpec) -> list[str]:
        is_ignored = spec.image and not spec.container
        return ["--image: ignored without --container-runtime"] if is_ignored else []

    @classmethod
    def begin(cls, folder: JobFolder, record: JobRecord, term: Term, locks: list[int]) -> None:
        login_node.queue_the_minimum(folder, record, term)

    @classmethod
    def look_after(cls, folder: JobFolder, term: Term, status: JobStatus) -> bool:
        return login_node.describe_the_wait(folder, term, status)

    @classmethod
    def purge(cls, record: JobRecord) -> None:
        login_node.cancel_all(record)

    @classmethod
    def has_gpus(cls, spec: JobSpec) -> bool:
        options = spec.slurm.options if spec.slurm else ()
        partition = [option for option in options if option.startswith("--partition=")]
        return "gpu" in commands.call("sinfo", "--noheader", "--format=%G", *partition)

    @property
    def is_busy(self) -> bool:
        return self._is_working or self._has_work.is_set() or bool(self._news or self._unqueued())

    def start(self, index: int, attempt: int) -> None:
        is_extra = self._has_its_minimum()
        self._workers[attempt] = WorkerRecord(index, attempt, is_preemptible=is_extra)
        self._has_work.set()

    def kill(self, index: int, attempt: int) -> None:
        if worker := self._workers.pop(attempt, None):
            self._strays.add(worker.allocation)
            self._has_work.set()

    def on_hang_up(self, attempt: int) -> None:
        self._workers.pop(attempt, None)  # Its job ends by itself, as completed.

    def on_signal(self, attempt: int) -> None:
        worker = self._workers.get(attempt)
        if worker and attempt not in self._departing:
            self._departing.add(attempt)
            self._signalled.append(worker)
            self._has_work.set()

    def remark(self, worker: WorkerRecord) -> str:
        job = self._jobs.get(worker.allocation)
        if job and not worker.process:
            return job.describe()
        return f"Slurm job {worker.allocation}" if worker.allocation else "being submitted"

    async def close(self) -> None:
        self._clerk.cancel()
        unfinished = {worker.allocation for worker in self.workers()} - {""}
        # What this misses ends as it starts, since it finds the job over.
        with contextlib.suppress(ShoalError, TimeoutError):
            async with asyncio.timeout(_TIME_TO_CANCEL):
                name = f"--name={job_name(self._record)}"
                await asyncio.to_thread(commands.call, "scancel", "--me", name, "--state=PENDING")
                if unfinished:
                    await asyncio.to_thread(commands.call, "scancel", "--quiet", *unfinished)

    async def _keep_up(self) -> None:
        interval, complaint = _SHORTEST_INTERVAL, ""
        while True:
            if self._has_work.is_set() and not complaint:
                interval = _SHORTEST_INTERVAL
            self._has_work.clear()
            self._is_working = True
            try:
                await self._review()
                await self._submit()
                complaint = ""
            except (ShoalError, OSError) as error:
                if not complaint:
                    self._news.append(f"warning: waiting for Slurm: {error}")
                complaint = str(error)
            self._is_working = False
            deadline = min(map(job_states.next_deadline, self._jobs.values()), default=math.inf)
            if complaint:
                await asyncio.sleep(interval)
            else:
                await wait_for_event(self._has_work, min(interval, deadline + 1))
            interval = min(2 * interval, _LONGEST_INTERVAL)

    async def _review(self) -> None:
        # Only what was known before the listing can be judged by it.
        known, signalled = self.workers(), list(self._signalled)
        listing = await asyncio.to_thread(commands.own_jobs)
        self._jobs = {job.id: job for job in listing if job.name == job_name(self._record)}
        if unexpected := self._jobs.keys() - self._seen:
            self._assign(self._in_doubt, max(unexpected, key=int))
        self._seen, self._in_doubt = set(self._jobs), []
        self._restarts = {
            job.id: self._restarts.get(job.id, job.restarts)
            if job.state == "COMPLETING"
            else job.restarts
            for job in self._jobs.values()
        }
        for allocation in list(self._interrupted):
            if (job := self._jobs.get(allocation)) is None or job.state != "COMPLETING":
                count = self._interrupted.pop(allocation)
                self._news += [Reinstated()] * count if job and job.state != "CANCELLED" else []
        for worker in signalled:
            self._signalled.remove(worker)
            job, restarts = self._jobs.get(worker.allocation), self._restarts.get(worker.allocation)
            if job_states.was_cancelled(job, restarts):
                self._news.append(Cancelled(worker))
                self._interrupted[worker.allocation] += not worker.is_expiring
            else:
                self._news.append(Refill())
        for worker in known:
            is_counted_on = (
                worker.attempt in self._workers and worker.attempt not in self._departing
            )
            if worker.allocation and is_counted_on:
                self._follow(worker)
        await self._cancel_strays()

    def _follow(self, worker: WorkerRecord) -> None:
        job = self._jobs.get(worker.allocation)
        has_ended = job is None or job.has_ended
        is_missing = self._is_left_behind(worker)
        wants_words = has_ended or is_missing
        last_words = login_node.last_words(self._folder, worker.allocation) if wants_words else ""
        news = job_states.judge(worker, job, last_words, is_missing=is_missing)
        if any(isinstance(item, Expiring) for item in news):
            self._workers[worker.attempt] = replace(self._workers[worker.attempt], is_expiring=True)
        self._news += news

    def _is_left_behind(self, worker: WorkerRecord) -> bool:
        """Slurm shows nothing of a task that failed while the others of its job run."""
        running = (other.allocation for other in self._workers.values() if other.process)
        if self._workers[worker.attempt].process or worker.allocation not in running:
            self._behind_since.pop(worker.attempt, None)
            return False
        now = time.monotonic()
        return now - self._behind_since.setdefault(worker.attempt, now) >= _TIME_TO_FOLLOW

    async def _cancel_strays(self) -> None:
        """One that runs gets until the next look to end by itself."""
        # Cancelling one whose signal is yet to be explained would pass for the user's doing.
        used = {worker.allocation for worker in (*self.workers(), *self._signalled)}
        strays = [
            job
            for job in self._jobs.values()
            if job.id not in used and not job.has_ended and job.state != "COMPLETING"
        ]
        doomed = [job.id for job in strays if job.is_waiting or job.id in self._strays]
        self._strays = {job.id for job in strays}
        if doomed:
            await asyncio.to_thread(commands.call, "scancel", "--quiet", *doomed)

    async def _submit(self) -> None:
        while unqueued := self._unqueued():
            batch = [worker for worker in unqueued if not worker.is_preemptible] or unqueued[:1]
            job = batch_job(self._folder, self._record, batch)
            try:
                allocation = await asyncio.to_thread(
                    login_node.submit, job, self._record, from_a_node=True
                )
                self._assign(batch, allocation)
            except BusyError:
                self._in_doubt = batch
                raise
            except ShoalError as error:
                self._news += [Ended(worker, f"was rejected by {error}") for worker in batch]
                for worker in batch:
                    self._workers.pop(worker.attempt, None)

    def _assign(self, batch: list[WorkerRecord], allocation: str) -> None:
        self._seen.add(allocation)
        for attempt in self._workers.keys() & {worker.attempt for worker in batch}:
            self._workers[attempt] = replace(self._workers[attempt], allocation=allocation)

    def _unqueued(self) -> list[WorkerRecord]:
        return [worker for worker in self.workers() if not worker.allocation]
