"""One pass over a step: this replica's micro-batches in turn, and then the two-phase commit."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.profiler import record_function

from shoal.common.control.progress_page import Activity
from shoal.distributed.topic import Passing
from shoal.errors import UsageError
from shoal.training.checks.data_check import Reload
from shoal.training.checks.guards import Guards
from shoal.training.core import commit
from shoal.training.core.attempt import Attempt
from shoal.training.core.calls import Calls
from shoal.training.core.commit import CommitRecord, Report, Schedule, Verdict
from shoal.training.core.draws import Draws
from shoal.training.core.feed import Feed
from shoal.training.core.tally import Tally
from shoal.training.replica.manager import RedoError
from shoal.training.state.buffers import Buffers

MOVE_IT = "the inner loop runs any number of times on a replica, so do it after that loop"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MicroBatch:
    index: int
    """Within its step."""
    size: int
    data: Any


class Pass:
    """It outlasts its attempts: when the group changes, it begins again with another share."""

    def __init__(
        self, calls: Calls, feed: Feed, draws: Draws, buffers: Buffers, guards: Guards, number: int
    ) -> None:
        self._calls, self._manager, self._job = calls, calls.manager, calls.manager.job
        self._feed, self._draws, self._buffers, self._guards = feed, draws, buffers, guards
        self._page = calls.manager.link.progress_page
        self._topic = Passing(self._job.progress.step, number)
        self.micro_batch: MicroBatch | None = None
        """The one in hand."""
        self.pace = 0.0
        self.lost_seconds = 0.0
        self._computing = contextlib.ExitStack()
        state = self._job.state
        state.check_parameters()
        for parameter in state.parameters.values():
            parameter.grad = None
        self._fingerprint = state.fingerprint()
        self._drawn = draws.since_mark() if self._manager.size > 1 else {}
        buffers.remember()
        self._begin_attempt()

    def next_micro_batch(self) -> MicroBatch | None:
        """Finishes the one in hand. None means that the share is done, or that its group is."""
        if self.micro_batch:
            self._finish_micro_batch(self.micro_batch.index)
        if self._manager.has_lost_a_member() or (index := next(self._indices, None)) is None:
            return None
        step, request = self._topic.step, self._feed.request(index, self._topic.number)
        self._page.show_micro_batch(step, index, request.numbers)
        self._page.show_activity(Activity.LOADING_DATA)
        with record_function("shoal.load"):
            data = self._feed.load(request, index)
        self._page.show_activity(Activity.COMPUTING_A_BATCH)
        self._computing.enter_context(self._draws.keyed("compute", step, self._topic.number, index))
        self._computing.enter_context(record_function("shoal.compute"))
        self.micro_batch = MicroBatch(index, len(request.numbers), data)
        return self.micro_batch

    def commit(self) -> tuple[CommitRecord, Tally] | None:
        """Afterwards the parameters hold the whole batch's gradient. None means that the group has
        changed instead, and that there is a new share to compute."""
        manager, attempt = self._manager, self.attempt
        try:
            manager.check_group(attempt.began_at)
            self.pace = attempt.measure_pace()
            report, group = attempt.report(self.pace, self._drawn, self._reload()), manager.group
            self._page.clear_micro_batch()
            self._page.show_activity(Activity.OUTSIDE_THE_INNER_LOOP)
            self._check_unchanged()
            with record_function("shoal.commit"):
                kinds, exchange = (Report, Verdict), attempt.exchange
                verdict = manager.run_round(
                    self._topic, report, self._decide, kinds, exchange, attempt.began_at
                )
        except RedoError:
            logger.debug("starting again %s", self._topic)
            attempt.discard()
            self.lost_seconds += time.monotonic() - attempt.began_at
            self._begin_attempt()
            return None
        record, tally = verdict.record, verdict.record.tally.unpack()
        attempt.publish(record, tally.sparse)
        if record.buffers:
            self._buffers.adopt(record.buffers)
        self._follow(verdict.schedule, is_same_group=manager.group is group)
        return record, tally

    def close(self) -> None:
        self.micro_batch = None
        self._computing.close()

    def check_no_gradients(self) -> None:
        for name, parameter in self._job.state.parameters.items():
            if parameter.grad is not None:
                raise UsageError(
                    f"{name} got a gradient inside the inner loop that did not come through "
                    "step.backward; replace loss.backward() with step.backward(loss), and unfreeze "
                    "parameters outside that loop"
                )

    def _begin_attempt(self) -> None:
        memory = self._calls.workspace.prepare(self._job.state.trainable())
        sizes = self._feed.micro_batches, self._feed.samples
        self.attempt: Attempt = Attempt(self._manager, self._guards, memory, *sizes)
        self._indices: Iterator[int] = iter(self.attempt.share)

    def _finish_micro_batch(self, index: int) -> None:
        self.close()
        self.check_no_gradients()
        if index == 0:
            self.attempt.buffers = self._buffers.take_changes()
        else:
            self._buffers.restore()
        self.attempt.finish_micro_batch(index)

    def _reload(self) -> Reload | None:
        is_comparable = self._manager.rank == 0 or self._job.progress.exact
        if not (self._calls.data_check.is_due and is_comparable):
            return None
        request = self._feed.request(0, self._topic.number)
        self._page.show_micro_batch(self._topic.step, 0, request.numbers)
        self._page.show_activity(Activity.LOADING_DATA)
        return self._feed.reload(request)

    def _check_unchanged(self) -> None:
        before, after = self._fingerprint, self._job.state.fingerprint()
        if after != before:
            name = next(name for name in before if before[name] != after[name])
            raise UsageError(f"{name} was changed inside the inner loop; {MOVE_IT}")

    def _decide(self, reports: list[Report]) -> Verdict:
        """On the leader."""
        manager, plan = self._manager, self.attempt.plan
        self._guards.compare([report.conditions for report in reports])
        schedule = Schedule(
            manager.balancer.observe(plan.root[1], [report.pace for report in reports]),
            self._calls.auditor.is_due(),
            self._calls.data_check.compare([r.reload for r in reports], self._topic.step),
            manager.checkpoints.saver.age,
        )
        return commit.decide(plan, reports, schedule, ends_epoch=self._feed.ends_epoch)

    def _follow(self, schedule: Schedule, *, is_same_group: bool) -> None:
        self._job.progress.audit_due |= schedule.audit
        self._calls.data_check.is_due = schedule.reload
        if schedule.paces and is_same_group:
            self._manager.paces = schedule.paces
        if self._manager.rank:
            self._manager.checkpoints.saver.age = schedule.checkpoint_age
