"""Keeps a job's status up to date with what the core and the backend know."""

import os

from shoal.backends.base import Backend
from shoal.common.job.status import Instance, JobStatus, State
from shoal.common.job.term import WorkerRecord
from shoal.controlplane.membership import summary
from shoal.controlplane.membership.core import Membership
from shoal.controlplane.membership.goodput import Goodput
from shoal.controlplane.membership.roster import Worker
from shoal.controlplane.membership.step_times import StepTimes


class Reporter:
    def __init__(self, core: Membership, backend: Backend, status: JobStatus) -> None:
        self._core, self._backend, self._status = core, backend, status
        self._refused_before = status.refused_suspensions
        self._goodput = Goodput(status.goodput, status.active_seconds, status.step)
        self._step_times = StepTimes()
        core.event_log.non_finite_step = status.non_finite_step
        core.event_log.evictions = status.evictions

    def describe(self, now: float, *, is_resizing: bool) -> None:
        core, status = self._core, self._status
        status.status, status.message = summary.job_state(core, now)
        if status.status is State.PENDING:
            status.message = self._backend.why_it_waits() or status.message
        if is_resizing and status.status is State.RUNNING:
            status.status = State.SCALING
        status.workers, status.world_size = len(core.workers.lasting), summary.world_size(core, now)
        status.checkpoint_trouble = core.unsaved.message
        status.refused_suspensions = self._refused_before + core.exit_policy.refused_suspensions
        self.note_progress(now)
        throughput = core.event_log.throughput
        status.samples_per_second = throughput.current if status.world_size else None
        status.samples_per_second_by_size = status.samples_per_second_by_size | throughput.by_size
        if (group := core.generations.formed) and (
            times := self._step_times.observe(group.members)
        ):
            status.step_times = times
        records = {record.attempt: record for record in self._backend.workers()}
        if group and (leader := group.members[0]).worker.attempt in records:
            status.leader_node = records[leader.worker.attempt].node
            status.leader_shares_output = leader.status.shares_output
            if not status.leader_shares_output and (node := status.leader_node):
                status.unshared_leaders = [*dict.fromkeys((node, *status.unshared_leaders))]
        status.instances = [
            Instance(core.spec.launcher_name, "launcher", "RUNNING", status.node, os.getpid()),
            *(
                self._instance(worker, records.get(worker.attempt), *said)
                for worker, said in summary.worker_states(core, now).items()
            ),
        ]

    def note_progress(self, now: float) -> None:
        status, progress, goodput = self._status, self._core.exit_policy.progress, self._goodput
        if self._core.exit_policy.has_trained and (
            progress.samples or progress.step != status.step
        ):
            status.step, status.loss = progress.step, progress.loss
        if progress.samples or progress.total_steps:
            status.total_steps = progress.total_steps
        status.non_finite_step = self._core.event_log.non_finite_step
        status.evictions = self._core.event_log.evictions
        goodput.pass_time(now)
        if trained := [replica for replica in self._core.workers.replicas if replica.has_trained]:
            furthest = max(trained, key=lambda replica: replica.progress.step)
            goodput.observe(furthest, furthest.progress)
            status.global_batch = furthest.status.global_batch or status.global_batch
        status.goodput, status.active_seconds = goodput.share, goodput.active_seconds

    def _instance(
        self, worker: Worker, record: WorkerRecord | None, state: str, note: str
    ) -> Instance:
        remark = self._backend.remark(record) if record else ""
        record = record or WorkerRecord(worker.index, worker.attempt)
        is_queued = state == "STARTING" and (remark or record.allocation) and not record.process
        return Instance(
            self._core.spec.worker_name(worker.index),
            "worker",
            "PENDING" if is_queued else state,
            record.node,
            record.process.pid if record.process else None,
            ", ".join(filter(None, (note, remark))),
            record.allocation,
        )
