"""One optimizer step, as the script sees it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.core.driver import Driver, StepState


class Step:
    """Iterate over it for this replica's micro-batches, and call `backward` on each one's loss.

    The inner body runs zero or more times. When the inner loop ends, `.grad` holds the gradient
    of the whole global batch, the same on every replica.
    """

    index: int
    """From 0, over the whole job."""
    epoch: int
    ends_epoch: bool

    def __init__(self, driver: Driver, state: StepState) -> None:
        self.index, self.epoch, self.ends_epoch = state.index, state.epoch, state.ends_epoch
        self._driver, self._state = driver, state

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
