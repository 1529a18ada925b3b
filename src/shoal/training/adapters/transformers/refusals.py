"""The options and subclasses of Trainer with which the promise cannot be kept."""

from typing import Any

import torch

from shoal.errors import UsageError
from shoal.training.adapters.inspection import calls_its_parent
from shoal.training.adapters.sharding.refusals import check_step, compiled

_SPLITS = "splits the model or the optimizer over a fixed group of processes"
_ARGUMENTS = {
    "deepspeed": _SPLITS,
    "fsdp": _SPLITS,
    "parallelism_config": _SPLITS,
    "auto_find_batch_size": "would let a device's free memory choose the global batch",
    "enable_jit_checkpoint": "takes the signal on which Shoal lets a worker leave",
    "save_on_each_node": "needs a fixed set of nodes, and only the leader saves",
    "ignore_data_skip": "would repeat samples, which a job on Shoal never does",
}
_WITH_SHARDS = {
    "bf16_full_eval": "would convert weights that are sharded",
    "fp16_full_eval": "would convert weights that are sharded",
    "sync_ref_model": "would copy sharded weights into a model that is whole",
}
_FUSED_WITH_BACKWARD = ("lomo", "_layerwise")


def check_arguments(args: Any, device: torch.device) -> None:
    for name, reason in _ARGUMENTS.items():
        if getattr(args, name, None):
            raise UsageError(f"{name} {reason}; leave it out of the TrainingArguments")
    if (optim := str(getattr(args.optim, "value", args.optim))).endswith(_FUSED_WITH_BACKWARD):
        raise UsageError(
            f"optim={optim!r} steps during the backward pass, before the replicas' gradients are "
            "added up; choose another optimizer"
        )
    if args.use_cpu and device.type != "cpu":
        raise UsageError(f"use_cpu is set, and this replica has {device}; give the job no GPUs")


def check_class(kind: type, base: type) -> None:
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        for name in ("train", "_inner_training_loop", "evaluation_loop"):
            if name in vars(ancestor) and not calls_its_parent(vars(ancestor)[name]):
                raise _own_loop(ancestor, name)
        if "_run_epoch" in vars(ancestor):
            raise _own_loop(ancestor, "_run_epoch")
        if "get_batch_samples" in vars(ancestor):
            raise _own_batches(ancestor)


def check_trainer(trainer: Any, trial: Any) -> None:
    check_arguments(trainer.args, trainer.args.device)  # The script may have changed them.
    if hasattr(trainer, "_buffered_inputs"):
        raise _own_batches(type(trainer))
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise UsageError(f"Accelerate is set up for DeepSpeed or FSDP, which {_SPLITS}; unset that")
    if trainer.is_model_parallel or trainer.is_distributed_loading_by_transformers:
        raise UsageError(
            "the model's device_map or tp_plan spreads it over devices, or puts it on another "
            "replica's; load it with neither"
        )
    if trainer.args.accelerator_config.split_batches:
        raise UsageError(
            "split_batches makes per_device_train_batch_size the global batch; leave it out, and "
            "divide that size by the number of virtual devices"
        )
    if trainer.args.train_sampling_strategy == "batch_rebalance":
        raise UsageError(
            "train_sampling_strategy='batch_rebalance' deals the samples out by rank; use "
            "'group_by_length'"
        )
    if trial is not None:
        raise UsageError(
            "hyperparameter_search would choose anew in each replica; run a job for each trial"
        )


def check_sharding(trainer: Any, *, is_strict: bool) -> None:
    args = trainer.args
    for name, reason in _WITH_SHARDS.items():
        if getattr(args, name, None):
            raise UsageError(f"{name} {reason}; leave it out, or leave --shards out")
    if getattr(args, "precompute_ref_log_probs", False) and trainer.ref_model is None:
        raise UsageError(
            "precompute_ref_log_probs would run the sharded model in one process at a time; leave "
            "it out, or give a ref_model"
        )
    if args.torch_compile and is_strict:
        raise compiled("with torch_compile, the model")
    for config in (getattr(part, "config", None) for part in trainer.model.modules()):
        for name, value in getattr(config, "__dict__", {}).items():
            if name.endswith("layerdrop") and value:
                raise UsageError(
                    f"{name} skips other layers in each process, and all must gather the same "
                    "ones; set it to 0, or leave --shards out"
                )
    check_step(trainer.training_step)
    check_step(trainer.compute_loss)


def _own_loop(kind: type, method: str) -> UsageError:
    return UsageError(
        f"{kind.__name__}.{method} replaces Trainer's loop, which the adapter must run; let it "
        "call super(), or write the script on Shoal's loop"
    )


def _own_batches(kind: type) -> UsageError:
    return UsageError(
        f"{kind.__name__} makes or keeps batches itself, so another replica could not compute "
        "them again; run it without the adapter, at a fixed size"
    )
