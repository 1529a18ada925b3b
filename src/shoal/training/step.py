"""One optimizer step, as the script sees it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.core import global_loss
from shoal.training.core.driver import Driver
from shoal.training.core.passes import StepState


class Step:
    """Iterate over it for this replica's micro-batches, and call `backward` on each one's loss.

    The inner body runs zero or more times. When the inner loop ends, `.grad` holds the gradient
    of the whole global batch, the same on every replica.
    """

    index: int
    """From 0, over the whole job."""
    epoch: int

    def __init__(self, driver: Driver, state: StepState) -> None:
        self.index, self.epoch = state.index, state.epoch
        self._driver, self._state = driver, state

    @property
    def ends_epoch(self) -> bool:
        """Over `shoal.Streams`, it is known once the inner loop is done."""
        if self._state.ends_epoch is None:
            self._committed("step.ends_epoch, over shoal.Streams,")
        return bool(self._state.ends_epoch)

    @property
    def loss(self) -> float:
        """The weighted mean over the global batch."""
        return self._committed("step.loss").loss

    @property
    def totals(self) -> dict[str, Any]:
        """What `add` was given, summed over the global batch."""
        return self._committed("step.totals").totals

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
        self._current().backward(loss, weight, scaler)

    def backward_global(
        self, encode: Callable[[Any], Sequence[Tensor]], loss_fn: Callable[..., Tensor]
    ) -> None:
        """In place of the inner loop, for a loss over the whole global batch.

        `encode(batch)` returns tensors with a row for each sample. `loss_fn(*features)` gets those
        of all micro-batches, in order, and returns the loss.
        """
        driver = self._current()
        driver.require_outside("step.backward_global")
        try:
            global_loss.backward_global(driver, encode, loss_fn)
        except BaseException:
            driver.abandon_pass()
            raise

    def add(self, **values: Any) -> None:
        """Add numbers, or tensors of a fixed shape, to `totals`."""
        for name, value in values.items():
            self._current().add_total(name, value)

    def __iter__(self) -> Iterator[Any]:
        driver = self._current()
        driver.begin_pass()
        try:
            while True:
                while micro_batch := driver.next_micro_batch():
                    yield micro_batch.data
                if driver.commit():
                    return
        except BaseException:
            driver.abandon_pass()
            raise

    def _current(self) -> Driver:
        if self._driver.step is not self._state:
            raise UsageError(f"step {self.index} is over; only the current step can be used")
        return self._driver

    def _committed(self, what: str) -> StepState:
        if self._driver.step is self._state:
            self._driver.require_outside(f"reading {what}")
        if self._state.passes == 0:
            raise UsageError(f"{what} is known only after the inner loop, `for batch in step:`")
        return self._state
