"""The driver, which owns the life of each step in one call of `run.steps`.

    if driver.enter():
        while driver.begin_step():
            driver.begin_pass()
            while True:
                while micro_batch := driver.next_micro_batch():
                    driver.backward(loss_of(micro_batch.data))
                if driver.commit():
                    break
            optimizer.step()
            driver.end_step()
        driver.end()

`run.steps` and `Step` are that code as two generators, and the adapters for frameworks make the
same calls. Whoever catches an exception in a pass calls `abandon_pass`.
"""

import contextlib
import functools
import logging
import math
import time
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.common.control.progress_page import Activity
from shoal.distributed.topic import EndingLoop, Skipping
from shoal.errors import UsageError
from shoal.training.checks import hooks
from shoal.training.checks.guards import Guards
from shoal.training.core.calls import Calls
from shoal.training.core.checked_pass import CheckedPass
from shoal.training.core.commit_record import CommitRecord
from shoal.training.core.feed import Feed, count_samples
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.core.passes import MOVE_IT, MicroBatch, Pass, StepState
from shoal.training.core.tally import as_value
from shoal.training.data import seeding
from shoal.training.replica.job_state import StepPhase
from shoal.training.state.buffers import Buffers
from shoal.training.state.marks import Probe
from shoal.training.state.opening import Opening
from shoal.training.state.progress import Result

logger = logging.getLogger(__name__)


class Driver:
    def __init__(self, calls: Calls, spec: LoopSpec) -> None:
        self._calls, self._manager, self._job = calls, calls.manager, calls.manager.job
        self._spec, self._state = spec, self._job.state
        if not self._state.objects:
            raise UsageError("nothing is tracked; call run.track(model=..., optimizer=...) first")
        self.call = calls.begin(spec.limits)
        self.device, self.verification = calls.device, calls.verification
        self.step: StepState | None = None
        self.steps_taken = 0
        """By this process."""
        self._page = self._manager.link.progress_page
        self.feed = Feed.open(calls, spec)
        self.draws = calls.new_draws()
        self._buffers, self._probe = Buffers(self._state, calls.device), Probe()
        self._guards = Guards(self._manager.link.note)
        self._pass: Pass | None = None
        self._pace = 0.0
        self._non_finite = 0
        """How many of the probe's values were so from the start."""
        self._is_warm = False
        self._held = contextlib.ExitStack()

    def enter(self, counter: str | None = None) -> bool:
        """True once this replica holds the job's state, and False if the job has finished this
        loop. `counter` names a wrapper that counts the steps from where this process begins."""
        calls, job, spec = self._calls, self._job, self._spec
        self._manager.micro_batches = spec.micro_batches
        job.check_entry = functools.partial(spec.check_entry, counter=counter)
        if calls.sharding.is_used:
            calls.verification.refuse("run.shard or --shards, whose gradients it cannot check")
            refusing = calls.sharding.training(self._state, is_deterministic=calls.is_deterministic)
            self._held.enter_context(refusing)
        streams = self.feed.is_slow_to_seek
        if not calls.enter("run.steps", self.feed.describe, self._get_ready, streams=streams):
            self._held.close()
            self._leave()
            return False
        job.phase = StepPhase.BETWEEN_STEPS
        self._manager.link.publish(micro_batches=spec.micro_batches)
        calls.workspace.reset()
        self._guards.watch(self._state.modules)
        self._state.note_finite()
        job.frozen.begin_loop()
        self._state.helpers.begin_loop()
        self._non_finite = Opening(self._state, self._buffers, self._probe).count_non_finite()
        calls.untracked.begin_loop(is_first=job.progress.first_step == 0)
        calls.data_check.is_due = job.progress.step == job.progress.first_step
        self._show_progress()
        return True

    def skip_to(self, steps: int, epochs: int, offset: int) -> None:
        """Before a loop's first step, for a framework that goes on from a checkpoint of its own."""
        progress = self._job.progress
        progress.step, progress.epoch = progress.step + steps, progress.epoch + epochs
        progress.offset = offset
        if not self._spec.is_done(progress):
            progress.order = self.feed.order_so_far()
        self._show_progress()

    def begin_step(self) -> StepState | None:
        """None once the loop's limit is reached. Members join and leave here."""
        manager, job, progress = self._manager, self._job, self._job.progress
        if self._spec.is_done(progress):
            return None
        self._page.show_activity(Activity.UNTIMED)
        self._calls.reach_boundary()
        is_finite = manager.rank != 0 or manager.checkpoints.save_if_due()
        with self._page.doing(Activity.LOADING_DATA):
            self.feed.seek()
        job.opening, job.phase = Opening(self._state, self._buffers, self._probe), StepPhase.OPEN
        self.steps_taken += 1
        self.step = StepState(
            progress.step,
            progress.epoch,
            self.feed.ends_epoch,
            self.feed.samples,
            began_at=time.monotonic(),
            opened_finite=is_finite,
            first_non_finite=None if is_finite else self._state.find_non_finite(),
            is_inspected=self.steps_taken.bit_count() == 1,
        )
        self._save_if_suspect()
        self._page.show_activity(Activity.OUTSIDE_THE_INNER_LOOP)
        self.draws.begin_step(progress.step)
        if manager.processes > 1:
            self.draws.mark()
        return self.step

    def begin_pass(self, *, is_a_mean: bool = True) -> Pass:
        """The loss `is_a_mean` of the micro-batches', or else a sum of which they are parts."""
        self.require_outside("iterating over the step again")
        parts = self._calls, self.feed, self.draws, self._buffers, self._guards
        kind = CheckedPass if self.verification.every else Pass
        self._pass = kind(*parts, self.open_step, is_a_mean=is_a_mean)
        self._job.phase = StepPhase.COMPUTING
        return self._pass

    def next_micro_batch(self) -> MicroBatch | None:
        return self._require_pass("taking a micro-batch").next_micro_batch()

    def backward(
        self,
        loss: Tensor,
        weight: float | Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        current = self._require_pass("step.backward")
        if current.micro_batch is None or not current.attempt.is_a_mean:
            raise UsageError("step.backward belongs inside the inner loop, `for batch in step:`")
        current.check_no_gradients()
        weight = float(current.micro_batch.size if weight is None else weight)
        if not 0 <= weight < math.inf:
            raise UsageError(f"the weight must be finite and not negative, and is {weight}")
        if weight == 0:
            current.attempt.pass_over(loss)
            return
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("step.backward takes the micro-batch's mean loss, a one-value tensor")
        if current.attempt.tally.weight not in (0, weight):
            raise UsageError("a micro-batch has one weight; give each step.backward on it the same")
        if scaler is not None and scaler.is_enabled() and not self._state.holds(scaler):
            raise UsageError("the GradScaler has state; add it to run.track(...)")
        current.attempt.backward(loss, weight, scaler.scale if scaler else None)

    def add_total(self, name: str, value: Any) -> None:
        self._require_pass("step.add").attempt.tally.add_total(name, as_value(name, value))

    def commit(self) -> CommitRecord | None:
        """None means that the group has changed, and the pass begins again with a new share."""
        current, step, job = self._require_pass("committing"), self.open_step, self._job
        if (committed := current.commit()) is None:
            self._save_if_suspect()
            return None
        record, tally = committed
        if tally.weight:
            step.loss = float(tally.loss) / tally.weight
            step.had_a_bad_loss |= not math.isfinite(step.loss)
            if tally.weight != self.feed.samples and current.attempt.is_a_mean:
                hooks.check_linear(self._state.parameters, self._guards.linear_hooks)
        if job.opening:  # A GPU has just been waited for.
            step.opened_finite &= job.opening.count_non_finite() <= self._non_finite
            if step.had_a_bad_loss or not step.opened_finite:  # The optimizer will spread it.
                step.first_non_finite = self._state.find_non_finite()
        job.opening = None
        if record.positions:
            step.samples = count_samples(job.progress.streams, record.positions)
        step.totals.update(tally.totals)
        step.record, step.ends_epoch, step.loads = record, record.ends_epoch, current.repeat + 1
        step.began_at += current.lost_seconds
        self._pass, self._pace, job.phase = None, current.pace, StepPhase.COMMITTED
        self.draws.end_pass(step.index, step.passes)
        if self._manager.processes > 1:
            self.draws.mark()
        step.passes += 1
        hooks.run_on_the_sum(self._state.parameters.values())
        return record

    def abandon_pass(self) -> None:
        """The step has no gradient, so the loop cannot go on."""
        if self._pass:
            self._pass.abandon()
            self._pass, self._job.phase = None, StepPhase.ABANDONED

    def end_step(self) -> None:
        if self.open_step.ends_epoch is None:  # The streams must move on, even with no gradient.
            self.begin_pass()
            while self.next_micro_batch() or not self.commit():
                pass
        step = self._close_step()
        if step.passes == 0:  # Changes of members ride on rounds, so each step has one.
            self._manager.barrier(Skipping(step.index))
        self._calls.keep_checkpoints(step.checkpoint_names)

    def end(self, result: Result | None = None) -> None:
        """Returns once the weights are checked, and safe from the loss of every replica. With a
        step still open, the loop counts as broken out of. `result` is for those who skip it."""
        manager, job = self._manager, self._job
        if self.step:
            step = self._close_step()
            job.progress.stopped = True
            self._calls.keep_checkpoints(step.checkpoint_names)
        self.feed.check_unchanged()
        self.close()
        self._state.helpers.end_loop()
        job.check_finite(job.progress.step - 1)
        topic = EndingLoop(job.progress.step)
        while not self._calls.auditor.try_audit(topic):
            pass
        manager.barrier(topic, manager.checkpoints.save_or_fail)
        job.phase = StepPhase.OUTSIDE_A_LOOP
        self._calls.finish(result)
        self._leave()

    def close(self) -> None:
        """Frees what the loop holds, however it ends."""
        self._page.show_activity(Activity.UNTIMED)
        self.feed.close()
        self.draws.close()
        self._held.close()

    def save_mid_step(self) -> None:
        """All processes of the replica call it."""
        if self._manager.rank == 0 and self.step and self._job.is_savable():
            with self._page.doing(Activity.UNTIMED):
                self._manager.checkpoints.save()

    def require_outside(self, what: str) -> None:
        """Of the inner loop."""
        if self._job.phase is StepPhase.ABANDONED:
            raise UsageError(
                "the inner loop was left early, by `break` or an exception, so the step has no "
                "gradient; use `continue` to skip a micro-batch, or `break` out of the outer loop"
            )
        if self._job.phase is StepPhase.COMPUTING:
            raise UsageError(f"{what} is not allowed inside the inner loop; {MOVE_IT}")

    def before_optimizer_step(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if self.step:
            self.require_outside("optimizer.step()")
            self._state.reshard()
            if self._manager.leads and not has_closure:
                record = self.step.record
                may_be_idle = record is not None and not record.tally.weight
                self._guards.on_optimizer_step(optimizer, may_be_idle=may_be_idle)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.step:
            self._calls.untracked.after_step_of(optimizer, self.step.index)

    @property
    def open_step(self) -> StepState:
        assert self.step is not None
        return self.step

    def _require_pass(self, what: str) -> Pass:
        if self._pass is None:
            raise UsageError(f"{what} belongs inside the inner loop, `for batch in step:`")
        return self._pass

    def _get_ready(self) -> None:
        """What a newcomer can do before it joins. Its first step is slow, and the whole job waits
        for that. Most of it is page faults, which it can take while the others train."""
        if self.feed.is_slow_to_seek:
            self.feed.seek()
        assignment = self._manager.link.assignment
        if assignment and assignment.rank is None and not self._is_warm:
            self._is_warm = True
            self._state.reserve_room()
            self._calls.workspace.warm_up(self._state)

    def _save_if_suspect(self) -> None:
        assignment = self._manager.link.assignment
        is_suspect = assignment is not None and assignment.save_at == self._job.progress.step
        if self._manager.rank == 0 and self._manager.shards.any("beginning a step", is_suspect):
            self.save_mid_step()

    def _close_step(self) -> StepState:
        step, job, untracked = self.open_step, self._job, self._calls.untracked
        self.require_outside("leaving the outer loop")
        self._state.check_parameters()
        if step.had_a_bad_loss:
            self._page.show_non_finite_loss(step.index)
        if not step.opened_finite or step.had_a_bad_loss:
            job.check_finite(step.index, step.first_non_finite)
        untracked.check()
        if step.ends_epoch:
            self.feed.check_unchanged()
        if step.is_inspected:  # The script may have built more since.
            untracked.search(step.index)
        self.step, self.feed.loads_per_step = None, step.loads
        job.progress.order = self.feed.order
        if step.record:
            job.progress.streams = step.record.positions
        job.progress.finish_step(ends_epoch=bool(step.ends_epoch))
        job.opening, job.phase = None, StepPhase.BETWEEN_STEPS
        logger.debug("step %d ended with a loss of %g", step.index, step.loss)
        self._page.count_step(step.samples, step.began_at, step.loss, self._pace)
        self._show_progress()
        return step

    def _show_progress(self) -> None:
        progress, length = self._job.progress, self._spec.length(self.feed.steps_per_epoch)
        self._page.show_step(
            progress.step, None if length is None else progress.first_step + length
        )

    def _leave(self) -> None:
        self._calls.leave()
        seeding.reseed(self._calls.seed, "after call", self.call)
