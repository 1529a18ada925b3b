"""One of Shoal's steps, as the run of accumulated batches that Lightning's epoch loop expects.

The first batch's turn computes the whole step over all replicas. Each turn then replays what one
batch on every virtual device did, and the last steps the optimizer.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.adapters.adapter import Contribution
from shoal.training.adapters.dependence import refuse_dependence
from shoal.training.adapters.lightning import refusals
from shoal.training.adapters.lightning.batches import Batches, Record
from shoal.training.adapters.lightning.library import AutomaticOptimization, StepFetcher, call
from shoal.training.core.driver import Driver
from shoal.training.core.passes import MicroBatch
from shoal.training.state.marks import mark


class StepBatches(StepFetcher):
    """Gives the loop itself in place of each batch, and so reaches `SharedOptimization`."""

    def __init__(
        self, trainer: Any, batches: Batches, driver: Driver, *, keeps_outputs: bool
    ) -> None:
        super().__init__()
        self._trainer, self._batches, self._driver = trainer, batches, driver
        self._keeps_outputs = keeps_outputs
        self._devices: int = trainer.strategy._devices.count
        self.count = -(-driver.feed.micro_batches // self._devices)
        self._first, self._turn = trainer.fit_loop.batch_idx + 1, -1
        self._for_hooks = driver.feed.load_common()
        self._records: list[Record] = []

    def __next__(self) -> "StepBatches":
        self._turn += 1
        self._batch_idx = self._first + self._turn
        self.done = bool(self._driver.open_step.ends_epoch) and self._turn == self.count - 1
        if self._for_hooks:
            self._batch = self._batches.transfer(self._for_hooks.pop(0))
        self._mark = mark(self._batch)
        return self

    def take_a_turn(self, optimization: Any, optimizer: Any) -> dict[str, Any]:
        """Returns the outputs for `on_train_batch_end`."""
        if mark(self._batch) != self._mark:
            raise UsageError(
                "on_train_batch_start has changed its batch, which is only the first device's; "
                "change batches in on_after_batch_transfer, or in training_step"
            )
        if self._turn == 0:
            optimization._on_before_zero_grad(optimizer)
            optimization._optimizer_zero_grad(self._batch_idx, optimizer)
            current = self._driver.begin_pass(is_a_mean=False)
            self._records = self._trainer.strategy._adapter.compute(current, self._compute)
            first_devices = [record["changes"] for record in self._records[:: self._devices]]
            refuse_dependence(self._batches.effects, first_devices)
        records = self._records[self._turn * self._devices :][: self._devices]
        self._batches.replay(records)
        losses = [record["loss"] for record in records if record["loss"] is not None]
        loss = torch.stack(losses).sum(0) if losses else None
        if self._turn == self.count - 1:
            self._step(optimization, optimizer)
        return {} if loss is None else {**records[0]["output"], "loss": loss}

    def _compute(self, micro_batch: MicroBatch) -> Contribution:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        plugin, module = trainer.precision_plugin, trainer.lightning_module
        turn, device = divmod(micro_batch.index, self._devices)
        divisor = self._find_divisor(micro_batch)
        with self._batches.recording(epoch_loop, micro_batch.data, device=device) as (
            batch,
            record,
        ):
            arguments = epoch_loop._build_kwargs(OrderedDict(), batch, self._first + turn)
            output = call._call_strategy_hook(trainer, "training_step", *arguments.values())
            result = AutomaticOptimization.output_result_cls.from_training_step_output(
                output, divisor
            )
            if result.closure_loss is not None:
                plugin.backward(
                    plugin.pre_backward(result.closure_loss, module), module, trainer.optimizers[0]
                )
            elif trainer.strategy._adapter.sharded:
                raise UsageError(
                    "training_step returned None, and with --shards the replica's other processes "
                    "need this one's backward pass; return the loss times 0"
                )
        is_shown = self._keeps_outputs and device == 0
        record |= {"loss": result.loss, "output": result.extra if is_shown else {}}
        return Contribution(result.loss, 1 / divisor, record)

    def _find_divisor(self, micro_batch: MicroBatch) -> float:
        """DDP would spread an epoch's last samples evenly, so here they count alike."""
        accumulation: int = self._trainer.accumulate_grad_batches
        if not self._driver.open_step.ends_epoch:
            return accumulation * self._devices
        first = micro_batch.index - micro_batch.index % self._devices
        sizes = self._driver.feed.sizes()[first : first + self._devices]
        is_even = self._trainer.train_dataloader.batch_size is None
        return accumulation * (len(sizes) if is_even else sum(sizes) / micro_batch.size)

    def _step(self, optimization: Any, optimizer: Any) -> None:
        losses = [record["loss"] for record in self._records if record["loss"] is not None]
        unused: list[Tensor | None] = [torch.stack(losses).sum(0) if losses else None]

        def closure() -> Tensor | None:
            if not unused:
                raise refusals.several_passes(optimizer)
            if (loss := unused.pop()) is not None:  # `on_after_backward` sees the whole gradient.
                self._trainer.precision_plugin.post_backward(loss, self._trainer.lightning_module)
            return loss

        optimization._optimizer_step(self._batch_idx, closure)


class SharedOptimization(AutomaticOptimization):
    def run(self, optimizer: Any, batch_idx: int, kwargs: dict[str, StepBatches]) -> dict[str, Any]:
        (batches,) = kwargs.values()
        return batches.take_a_turn(self, optimizer)
