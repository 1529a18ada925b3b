"""One pass over a step: this replica's micro-batches in turn, and then the two-phase commit."""

import contextlib
import functools
import logging
import math
import operator
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shoal.common.control.progress_page import Activity
from shoal.distributed.topic import Gathering, Passing
from shoal.errors import UsageError
from shoal.training.checks.data_check import Reload
from shoal.training.checks.guards import Guards
from shoal.training.core import commit_record
from shoal.training.core.attempt import Attempt, Computed
from shoal.training.core.calls import Calls
from shoal.training.core.commit_record import CommitRecord, Report, Schedule, Verdict
from shoal.training.core.draws import Draws
from shoal.training.core.feed import Feed
from shoal.training.core.forecast import Forecast, Kind
from shoal.training.core.profiling import profiled
from shoal.training.core.tally import Tally
from shoal.training.core.waves import WaveAttempt
from shoal.training.replica.manager import RedoError
from shoal.training.state.buffers import Buffers, NewBuffers
from shoal.training.state.encoded import Encoded
from shoal.training.state.marks import is_dense, same_bits, sample

MOVE_IT = "the inner loop runs any number of times on a replica, so do it after that loop"

logger = logging.getLogger(__name__)


@dataclass
class StepState:
    index: int
    epoch: int
    ends_epoch: bool | None
    """Over `shoal.Streams`, it is known only once a pass has committed."""
    samples: int
    began_at: float
    """Moved on by the time that is lost to failures."""
    opened_finite: bool
    first_non_finite: str | None
    """A parameter that was found so before the script could step its optimizer."""
    is_inspected: bool
    """It gets the checks that are too slow for every step."""
    passes: int = 0
    """Committed ones."""
    loads: int = 0
    record: CommitRecord | None = None
    loss: float = math.nan
    totals: dict[str, Any] = field(default_factory=dict)
    had_a_bad_loss: bool = False
    checkpoint_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MicroBatch:
    index: int
    """Within its step."""
    size: int
    data: Any


class Pass:
    """It outlasts its attempts: when the group changes, it begins again with another share."""

    def __init__(
        self,
        calls: Calls,
        feed: Feed,
        draws: Draws,
        buffers: Buffers,
        guards: Guards,
        step: StepState,
        *,
        is_a_mean: bool,
    ) -> None:
        self._calls, self._manager, self._job = calls, calls.manager, calls.manager.job
        self._feed, self._draws, self._buffers, self._guards = feed, draws, buffers, guards
        self._page = calls.manager.link.progress_page
        self._topic = Passing(step.index, step.passes)
        self.repeat = step.loads
        """How often the step has been loaded before."""
        self._is_a_mean, self._is_inspected = is_a_mean, step.is_inspected
        self._forecaster = calls.workspace.forecaster
        self._loaded: dict[int, Any] = {}
        """Micro-batches that wait for their turn."""
        self._set_aside: dict[int, Computed] = {}
        """Those that were in hand when a member was lost. The next share may have them again."""
        self._new_buffers: Callable[[], NewBuffers | None] = lambda: None
        self.micro_batch: MicroBatch | None = None
        """The one in hand."""
        self._turn = 0
        self.pace = 0.0
        self.lost_seconds = 0.0
        self._computing = contextlib.ExitStack()
        state = self._job.state
        state.check_parameters()
        for parameter in state.parameters.values():
            parameter.grad = None
        self._fingerprint = state.fingerprint()
        # A write through `.data` leaves no mark. Reading values waits for a GPU, so it is rare.
        watched = state.parameters.items() if step.is_inspected else ()
        self._values = {name: sample(p).clone() for name, p in watched if is_dense(p)}
        self._drawn = draws.since_mark() if self._manager.processes > 1 else {}
        buffers.remember()
        self._begin_attempt()

    def next_micro_batch(self) -> MicroBatch | None:
        """Finishes the one in hand. None means that the share is done, or that its group is."""
        if not self._has_begun:
            self._begin_computing()
        if self.micro_batch:
            self._finish_micro_batch(self._turn)
        if self.attempt.must_begin_again:
            self._begin_attempt()
            self._begin_computing()
        while not self._manager.has_lost_a_member() and (index := next(self._indices, -1)) >= 0:
            if index in self._set_aside:
                self.attempt.take_up(index, self._set_aside.pop(index))
            elif self._take(index):
                return self.micro_batch
            self.attempt.finish_micro_batch(index)
        return None

    def gather(self, compute: Callable[[Any], Encoded], *, only_reads: bool) -> dict[int, Encoded]:
        """What `compute` gives for each micro-batch of the step, on every replica. It comes before
        the pass's own micro-batches, and makes the draws that they will. They are loaded again,
        unless it `only_reads` them."""
        done: dict[int, Encoded] = {}
        while True:
            for turn in self.attempt.turns:
                if turn not in done and (micro_batch := self._take(turn)):
                    done[micro_batch.index] = compute(micro_batch.data)
                    self.close()
                    if only_reads:
                        self._loaded[micro_batch.index] = micro_batch.data
                    else:
                        self.restore_buffers()
            self._page.clear_micro_batch()
            try:
                kind = dict[int, Encoded]
                merge = functools.partial(functools.reduce, operator.or_)
                whole: dict[int, Encoded] = self._manager.run_round(
                    Gathering(self._topic.step), done, merge, (kind, kind)
                )
            except RedoError:
                if self._manager.shards.size > 1:  # The new waves are not the old ones.
                    done.clear()
                continue
            finally:
                self._begin_attempt()
            self.repeat += not only_reads
            self._page.show_activity(Activity.COMPUTING_A_BATCH)
            return whole

    def restore_buffers(self) -> None:
        self._buffers.restore()

    def commit(self) -> tuple[CommitRecord, Tally] | None:
        """Afterwards the parameters hold the whole batch's gradient. None means that the group has
        changed instead, and that there is a new share to compute."""
        manager, attempt = self._manager, self.attempt
        try:
            manager.check_group(attempt.began_at)
            self.pace = attempt.measure_pace()
            report = attempt.report(self._new_buffers(), self.pace, self._drawn, self._reload())
            group = manager.group
            self._page.clear_micro_batch()
            self._page.show_activity(Activity.OUTSIDE_THE_INNER_LOOP)
            self._check_unchanged()
            with profiled("shoal.commit"):
                kinds, exchange = (Report, Verdict), attempt.exchange
                verdict = manager.run_round(
                    self._topic, report, self._decide, kinds, exchange, attempt.began_at
                )
        except RedoError:
            verdict = None  # The error's frames hold the attempt's memory until this block ends.
        if verdict is None:
            self._start_again()
            return None
        record, tally = verdict.record, verdict.record.tally.unpack()
        self._job.state.reshard()
        attempt.publish(record, tally.sparse)
        if record.buffers:
            self._buffers.adopt(record.buffers)
        self._follow(verdict.schedule, is_same_group=manager.group is group)
        if verdict.forecast:
            self._forecaster.forecasts[self._kind] = verdict.forecast
        return record, tally

    def close(self) -> None:
        self.micro_batch = None
        self._computing.close()

    def abandon(self) -> None:
        self.close()
        self.attempt.abandon()

    def check_no_gradients(self) -> None:
        for name, parameter in self._job.state.parameters.items():
            if parameter.grad is not None:
                raise UsageError(
                    f"{name} got a gradient inside the inner loop that did not come through "
                    "step.backward; replace loss.backward() with step.backward(loss), and unfreeze "
                    "parameters outside that loop"
                )

    def _take(self, turn: int) -> MicroBatch | None:
        """None if its stream has ended."""
        self._page.show_activity(Activity.LOADING_DATA)
        with profiled("shoal.load"):
            step, self._turn = self._topic.step, turn
            request = self._feed.request(turn, self.repeat) if turn in self.attempt.share else None
            index = self.attempt.take_turn(turn, has_data=bool(request and request.part))
            if index is None:
                return None
            if request is None or index != turn:
                request = self._feed.request(index, self.repeat)
            self._page.show_micro_batch(step, index, request.part.numbers)
            is_loaded = index in self._loaded
            data = self._loaded.pop(index) if is_loaded else self._feed.load(request, index)
        self._page.count_micro_batch()
        self._page.show_activity(Activity.COMPUTING_A_BATCH)
        self._computing.enter_context(self._draws.keyed("compute", step, self._topic.number, index))
        self._computing.enter_context(profiled("shoal.compute"))
        self.micro_batch = MicroBatch(index, len(request.part), data)
        return self.micro_batch

    def _start_again(self) -> None:
        logger.debug("starting again %s", self._topic)
        self.attempt.discard()
        self.lost_seconds += time.monotonic() - self.attempt.began_at
        self._begin_attempt()

    def _new_attempt(self) -> Attempt:
        memory = self._calls.workspace.prepare(self._job.state)
        sharding = self._calls.sharding
        make = functools.partial(WaveAttempt, sharding) if sharding.is_used else Attempt
        return make(self._manager, self._guards, memory, self._feed, is_a_mean=self._is_a_mean)

    def _forecast(self) -> Forecast | None:
        return self._forecaster.forecasts.get(self._kind)

    def _sets_aside(self) -> bool:
        """A sharded model's gradients are in the tree before their micro-batch ends."""
        return not self._calls.sharding.is_used

    def _begin_attempt(self) -> None:
        self.attempt: Attempt = self._new_attempt()
        self._indices: Iterator[int] = iter(self.attempt.turns)
        self._kind: Kind = self._topic.number, self.attempt.layout.checksum
        self._has_begun = False

    def _begin_computing(self) -> None:
        if not self._manager.is_connected(self.attempt.device):
            self._connect()
            self._begin_attempt()  # The group may have changed, and the wait is no part of a pace.
        self._has_begun = True
        purpose = zlib.crc32(repr((self._topic.step, self._kind)).encode())
        self.attempt.begin(self._forecast(), purpose, is_inspected=self._is_inspected)

    def _connect(self) -> None:
        """A generation's first pass makes the transports, and takes the leader's forecasts."""
        manager, forecaster, device = self._manager, self._forecaster, self.attempt.device

        def offer(_: list[None]) -> list[tuple[Kind, Forecast]]:
            return list(forecaster.forecasts.items())

        def adopt(forecasts: list[tuple[Kind, Forecast]]) -> None:
            forecaster.forecasts = dict(forecasts)
            manager.communicator(device)

        while not manager.is_connected(device):
            with contextlib.suppress(RedoError):
                kinds = None, list[tuple[Kind, Forecast]]
                manager.run_round(self._topic, None, offer, kinds, adopt)

    def _finish_micro_batch(self, index: int) -> None:
        is_own = self.micro_batch is not None and self.micro_batch.index == index
        self.close()
        self.check_no_gradients()
        if is_own and index == self._feed.first_index:
            self._new_buffers = self._buffers.take_changes()
        else:
            self._buffers.restore()
        if self._sets_aside() and self._manager.has_lost_a_member():
            self._set_aside = {index: self.attempt.set_aside()}
        else:
            self.attempt.finish_micro_batch(index)

    def _reload(self) -> Reload | None:
        is_due = self._calls.data_check.is_due
        if not (is_due and (request := self._feed.request_to_check(self.repeat))):
            return None
        self._page.show_micro_batch(self._topic.step, 0, request.part.numbers)
        self._page.show_activity(Activity.LOADING_DATA)
        return self._feed.reload(request)

    def _check_unchanged(self) -> None:
        before, after = self._fingerprint, self._job.state.fingerprint()
        if after != before:
            name = next(name for name in before if before[name] != after[name])
            raise UsageError(f"{name} was changed inside the inner loop; {MOVE_IT}")
        for name, values in self._values.items():
            if not same_bits([values], [sample(self._job.state.parameters[name])]):
                raise UsageError(
                    f"{name} was changed inside the inner loop, through .data. If a layer sets it "
                    "from its first batch, run one batch through the model before run.track"
                )

    def _decide(self, reports: list[Report]) -> Verdict:
        """On the leader."""
        manager, plan = self._manager, self.attempt.plan
        self._guards.compare([report.conditions for report in reports])
        paces = [report.pace for report in reports[:: manager.shards.size]]
        schedule = Schedule(
            manager.balancer.observe(plan.root[1], paces) if self._feed.can_rebalance else None,
            self._calls.auditor.is_due(),
            self._calls.data_check.compare([r.reload for r in reports], self._topic.step),
            manager.checkpoints.saver.age,
        )
        verdict = commit_record.decide(plan, reports, schedule, ends_epoch=self._feed.ends_epoch)
        seen = [report.observation for report in reports if report.observation]
        verdict.forecast = self._forecaster.revise(self._kind, seen, verdict.record.present)
        return verdict

    def _follow(self, schedule: Schedule, *, is_same_group: bool) -> None:
        self._job.progress.audit_due |= schedule.audit
        self._calls.data_check.is_due = schedule.reload
        if schedule.paces and is_same_group:
            self._manager.paces = schedule.paces
        if not self._manager.leads:
            self._manager.checkpoints.saver.age = schedule.checkpoint_age
