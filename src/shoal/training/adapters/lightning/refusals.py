"""The options and callbacks of Lightning with which the promise cannot be kept."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal.errors import UsageError
from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.lightning.library import MODULES_OWN, pl
from shoal.training.adapters.sharding.refusals import check_step, compiled
from shoal.training.state import reach
from shoal.training.state.helpers import mirrors
from shoal.training.state.marks import mark

_CALLBACKS = {
    "BatchSizeFinder": "would let a device's free memory choose the global batch",
    "LearningRateFinder": "trains and then goes back, on each replica by itself",
    "GradientAccumulationScheduler": "changes the global batch half way through a loop",
    "StochasticWeightAveraging": "replaces the scheduler half way, unlike WeightAveraging",
    "ModelPruning": "replaces parameters half way through a loop",
}


def check(trainer: Any, adapter: Adapter) -> None:
    device = adapter.run.device
    if isinstance(trainer.accelerator, pl.accelerators.CPUAccelerator) != (device.type == "cpu"):
        raise UsageError(
            f"the Trainer has a {type(trainer.accelerator).__name__}, and this replica has "
            f"{device}; leave `accelerator` out, or change the job's --gpus"
        )
    is_strict = torch.are_deterministic_algorithms_enabled() and not (
        torch.is_deterministic_algorithms_warn_only_enabled() or torch.backends.cudnn.benchmark
    )
    if adapter.calls.is_deterministic and not is_strict:
        raise UsageError(
            "the Trainer's `deterministic` or `benchmark` lets kernels vary; leave it out, or give "
            "up repeatable bits with shoal.join(deterministic=False)"
        )
    if trainer.state.fn == "fit":
        _check_training(trainer, trainer.lightning_module)


def check_sharding(module: Any, adapter: Adapter) -> None:
    if module._compiler_ctx and adapter.calls.is_deterministic:
        raise compiled(type(module).__name__)
    if any(isinstance(each, pl.callbacks.WeightAveraging) for each in module.trainer.callbacks):
        raise UsageError(
            "WeightAveraging keeps a whole copy of the model; leave it out, or leave --shards out"
        )
    check_step(module.training_step)
    check_step(module.backward)


def check_optimizer(optimizers: list[Any]) -> None:
    if isinstance(optimizers[0], torch.optim.LBFGS):
        raise several_passes(optimizers[0])


def several_passes(optimizer: object) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} computes the loss several times in a step, which this "
        "strategy does not; write the script on Shoal's loop"
    )


def _check_training(trainer: Any, module: Any) -> None:
    if not module.automatic_optimization:
        raise UsageError(
            "manual optimization steps the optimizer inside training_step, before the replicas' "
            "gradients are added up; write the script on Shoal's loop"
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise UsageError("training_step fetches its own batches from dataloader_iter; take `batch`")
    if trainer._accelerator_connector._layer_sync:
        raise UsageError("sync_batchnorm needs all devices' batches at once; leave it out")
    if trainer.reload_dataloaders_every_n_epochs:
        raise UsageError(
            "reload_dataloaders_every_n_epochs changes the data half way through a loop; give the "
            "sampler or the dataset a set_epoch method"
        )
    if trainer._val_check_time_interval is not None:
        raise UsageError("a val_check_interval by the clock is not repeatable; give it in batches")
    for name, reason in _CALLBACKS.items():
        if any(isinstance(callback, getattr(pl.callbacks, name)) for callback in trainer.callbacks):
            raise UsageError(f"{name} {reason}; leave it out")


def refusing_stale_copies(trainer: Any, load: Callable[[], None]) -> Callable[[], None]:
    """Lightning would load `ckpt_path` now. Until Shoal does, a hook that copies the weights finds
    the initial ones."""
    known = _mark_copies(trainer).keys()

    def checked() -> None:
        before = _mark_copies(trainer)
        load()
        for name, now in _mark_copies(trainer).items():
            if name not in known and now == before.get(name):
                raise UsageError(
                    f"{name} copies the weights as they were before ckpt_path was loaded, which "
                    "comes after on_train_start; restore that copy in on_load_checkpoint, or load "
                    "the weights before fit"
                )

    return checked


def _mark_copies(trainer: Any) -> dict[str, object]:
    shapes, marks = {p.shape for p in trainer.lightning_module.parameters()}, {}
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name, value in vars(owner).items():
            is_a_module = isinstance(value, nn.Module)
            parts = (
                [value.state_dict()]
                if is_a_module
                else [value, *reach.attributes_of(value).values()]
            )
            copies = [part for part in parts if mirrors(part, shapes)]
            if copies and name not in MODULES_OWN:
                marks[f"{type(owner).__name__}.{name}"] = mark(copies)
    return marks
