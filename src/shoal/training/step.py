"""One optimizer step: a global batch, of which this replica is handed its share."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal.common.control.progress_page import Activity
from shoal.errors import UsageError
from shoal.training.checks import hooks
from shoal.training.data.sources import GlobalBatch
from shoal.training.gradients import GradientSum
from shoal.training.replica.manager import RedoError
from shoal.training.state.marks import count_non_finite, same_bits
from shoal.training.tally import as_value

if TYPE_CHECKING:
    from shoal.training.loop import Loop

_MOVE_IT = "the inner loop runs any number of times on a replica, so do it after that loop"


class Step:
    """Iterate over it for this replica's micro-batches, and call `backward` on each one's loss.

    The inner body runs zero or more times. When the inner loop ends, `.grad` holds the gradient
    of the whole global batch, the same on every replica.
    """

    index: int
    """From 0, over the whole job."""
    epoch: int
    ends_epoch: bool

    def __init__(self, loop: "Loop", cut: GlobalBatch, *, is_finite: bool) -> None:
        self.index, self.epoch = loop.progress.step, loop.progress.epoch
        self.ends_epoch = cut.ends_epoch
        self._loop, self._cut = loop, cut
        self._passes = 0
        """Finished ones."""
        self._loss = math.nan
        self._totals: dict[str, Any] = {}
        self._opening, self._opening_values = self._marks(), loop.read_probe()
        self._opened_finite = is_finite
        self._had_a_bad_loss = False
        self._sum: GradientSum | None = None
        self._size = 0
        """Of the micro-batch in hand."""
        self._broken_off = False
        self._began_at = time.monotonic()
        """Moved on by the time that is lost to failures."""

    @property
    def loss(self) -> float:
        """The weighted mean over the global batch."""
        self._require_sum("step.loss")
        return self._loss

    @property
    def totals(self) -> dict[str, Any]:
        """What `add` was given, summed over the global batch."""
        self._require_sum("step.totals")
        return self._totals

    def backward(
        self,
        loss: Tensor,
        *,
        weight: float | Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add a micro-batch's mean loss to the step.

        `weight` is the number of things that the loss is a mean of: samples by default, or say
        tokens. A weight of 0 adds nothing, whatever the loss.
        """
        total = self._require_micro_batch("step.backward")
        self._check_no_gradients()
        weight = float(self._size if weight is None else weight)
        if not 0 <= weight < math.inf:
            raise UsageError(f"the weight must be finite and not negative, and is {weight}")
        if weight == 0:
            return
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("step.backward takes the micro-batch's mean loss, a one-value tensor")
        if total.tally.weight not in (0, weight):
            raise UsageError("a micro-batch has one weight; give each step.backward on it the same")
        if scaler is not None and scaler.is_enabled() and not self._loop.state.holds(scaler):
            raise UsageError("the GradScaler has state; add it to run.track(...)")
        total.backward(loss, weight, scaler.scale if scaler else None)

    def add(self, **values: Any) -> None:
        """Add numbers, or tensors of a fixed shape, to `totals`."""
        tally = self._require_micro_batch("step.add").tally
        for name, value in values.items():
            tally.add_total(name, as_value(name, value))

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop
        if loop.step is not self:
            raise UsageError(f"step {self.index} is over; only the current step can be iterated")
        self._require_outside("iterating over the step again")
        loop.state.check_parameters()
        for parameter in loop.state.parameters.values():
            parameter.grad = None
        before = loop.state.fingerprint()
        draws = loop.draws.since_mark() if loop.manager.size > 1 else {}
        loop.buffers.remember()
        try:
            while True:
                tried_at = time.monotonic()
                try:
                    yield from self._attempt_pass(before, draws)
                    break
                except RedoError:
                    loop.save_if_suspect()
                    self._began_at += time.monotonic() - tried_at
        except BaseException:
            self._broken_off = True
            raise
        finally:
            self._sum = None
        loop.draws.end_pass(self.index, self._passes)
        if loop.manager.size > 1:
            loop.draws.mark()
        self._passes += 1
        hooks.run_on_the_sum(loop.state.parameters.values())

    def _attempt_pass(self, before: dict[str, object], draws: dict[str, int]) -> Iterator[Any]:
        loop, manager, progress_page = (
            self._loop,
            self._loop.manager,
            self._loop.manager.link.progress_page,
        )
        total = self._sum = loop.begin_sum(self._cut)
        for index in total.share:
            manager.check_group(total.began_at)
            order = loop.order(self.index, self._cut, index, self._passes)
            progress_page.show_micro_batch(self.index, index, order.numbers)
            self._size = len(order.numbers)
            progress_page.show_activity(Activity.LOADING_DATA)
            batch = loop.load(order, index)
            progress_page.show_activity(Activity.COMPUTING_A_BATCH)
            with loop.draws.keyed("compute", self.index, self._passes, index):
                yield batch
            self._check_no_gradients()
            if index == 0:
                total.buffers = loop.buffers.take_changes()
            else:
                loop.buffers.restore()
            total.finish_micro_batch(index)
        total.stop_the_clock()
        if loop.data_check.is_due and (manager.rank == 0 or loop.progress.exact):
            order = loop.order(self.index, self._cut, 0, self._passes)
            progress_page.show_micro_batch(self.index, 0, order.numbers)
            progress_page.show_activity(Activity.LOADING_DATA)
            total.reload = loop.reload(order)
        progress_page.clear_micro_batch()
        progress_page.show_activity(Activity.OUTSIDE_THE_INNER_LOOP)
        after = loop.state.fingerprint()
        if after != before:
            name = next(name for name in before if before[name] != after[name])
            raise UsageError(f"{name} was changed inside the inner loop; {_MOVE_IT}")
        topic = f"in pass {self._passes + 1} over step {self.index}"
        verdict, tally = total.exchange(topic, draws, loop.auditor.is_due)
        loop.progress.audit_due |= verdict.audit
        loop.data_check.is_due = verdict.reload
        if manager.rank:
            manager.checkpoints.saver.age = verdict.checkpoint_age
        loop.pace = total.pace
        if verdict.buffers:
            loop.buffers.adopt(verdict.buffers)
        if tally.weight:
            self._loss = float(tally.loss) / tally.weight
            self._had_a_bad_loss |= not math.isfinite(self._loss)
            if tally.weight != len(self._cut.numbers):
                hooks.check_linear(loop.state.parameters, loop.guards.linear_hooks)
        # A GPU has just been waited for.
        self._opened_finite &= count_non_finite(self._opening_values) <= loop.non_finite
        self._totals.update(tally.totals)

    def _is_untouched(self) -> bool:
        """Whether the state is still that which a checkpoint before this step would hold."""
        loop = self._loop
        if self._passes:
            return False
        if self._sum is not None or self._broken_off:
            loop.buffers.restore()  # A forward pass may have been half done.
        is_same = self._opening == self._marks()
        return is_same and same_bits(self._opening_values, loop.read_probe())

    def _marks(self) -> object:
        state = self._loop.state
        trainable = [parameter.requires_grad for parameter in state.parameters.values()]
        modes = [part.training for part in state.parts]
        return (
            state.fingerprint(),
            state.helpers.fingerprint(),
            state.attributes.remember(),
            trainable,
            modes,
        )

    def _find_divergence(self) -> int | None:
        """The step that may have left the weights not finite."""
        if not self._opened_finite:
            return self.index - 1
        return self.index if self._had_a_bad_loss else None

    def _check_no_gradients(self) -> None:
        for name, parameter in self._loop.state.parameters.items():
            if parameter.grad is not None:
                raise UsageError(
                    f"{name} got a gradient inside the inner loop that did not come through "
                    "step.backward; replace loss.backward() with step.backward(loss), and unfreeze "
                    "parameters outside that loop"
                )

    def _require_micro_batch(self, what: str) -> GradientSum:
        if self._sum is None:
            raise UsageError(f"{what} belongs inside the inner loop, `for batch in step:`")
        return self._sum

    def _require_outside(self, what: str) -> None:
        if self._broken_off:
            raise UsageError(
                "the inner loop was left early, by `break` or an exception, so the step has no "
                "gradient; use `continue` to skip a micro-batch, or `break` out of the outer loop"
            )
        if self._sum is not None:
            raise UsageError(f"{what} is not allowed inside the inner loop; {_MOVE_IT}")

    def _require_sum(self, what: str) -> None:
        self._require_outside(f"reading {what}")
        if self._passes == 0:
            raise UsageError(f"{what} is known only after the inner loop, `for batch in step:`")
