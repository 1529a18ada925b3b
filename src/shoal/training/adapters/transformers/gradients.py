"""One pass over a step, through Trainer's own `training_step`."""

from typing import Any

import torch

from shoal.training.adapters.adapter import Contribution
from shoal.training.adapters.dependence import refuse_dependence
from shoal.training.adapters.transformers.trainer import AdaptedTrainer
from shoal.training.core.driver import Driver
from shoal.training.core.passes import MicroBatch, Pass
from shoal.training.patching import replaced
from shoal.training.state.encoded import Encoded


def compute_gradients(adapted: AdaptedTrainer, driver: Driver, model: Any) -> None:
    trainer, state, count = adapted.trainer, adapted.trainer.state, driver.feed.micro_batches
    devices = min(adapted.devices.count, count)
    if not model.training:  # On every replica, and before a schedule-free optimizer is watched.
        model.train()
    trainer.optimizer.train()
    current = driver.begin_pass(is_a_mean=False)
    items = _count_items(trainer, current, devices)
    # Each loss is one device's, and Accelerate takes the mean that DDP would.
    trainer.accelerator.gradient_accumulation_steps = devices
    trainer.current_gradient_accumulation_steps = count / devices

    def compute(micro_batch: MicroBatch) -> Contribution:
        inputs, seen = micro_batch.data, state.num_input_tokens_seen
        # By this number `compute_loss` makes up for that mean, where it divides by all the tokens.
        as_under_ddp = replaced(trainer.accelerator.state, num_processes=devices)
        with adapted.recording() as record, as_under_ddp:
            loss = trainer.training_step(model, inputs, items[micro_batch.index] if items else None)
        trainer._track_num_input_tokens(inputs)
        record["tokens"], state.num_input_tokens_seen = state.num_input_tokens_seen - seen, seen
        record["flos"] = float(trainer.floating_point_ops(inputs))
        return Contribution(loss / devices, 1 / count, record)

    records = adapted.adapter.compute(current, compute)
    refuse_dependence(adapted.effects, [record["changes"] for record in records[::devices]])
    for index, record in enumerate(records):
        state.num_input_tokens_seen += record["tokens"]
        trainer.current_flos += record["flos"]
        adapted.replay(record, is_first_device=index % devices == 0)


def _count_items(trainer: Any, current: Pass, devices: int) -> list[torch.Tensor]:
    """By micro-batch, the `num_items_in_batch` that its loss is to be divided by, if any."""
    if not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
        return []

    def count(inputs: Any) -> Encoded:
        found = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        return Encoded.of(None if found is None else torch.as_tensor(found), "the count")

    gathered = current.gather(count, only_reads=True)
    counts = [gathered[index].decode(trainer.args.device) for index in sorted(gathered)]
    if any(found is None for found in counts):
        return []
    if trainer.args.average_tokens_across_devices:
        return [torch.stack(counts).sum()] * len(counts)
    by_device = [torch.stack(counts[device::devices]).sum() for device in range(devices)]
    return [by_device[index % devices] for index in range(len(counts))]
