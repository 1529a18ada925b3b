"""`install`: the changes to Trainer, TrainingArguments and Accelerate.

Accelerate goes on seeing one process, and so wraps and splits nothing. The script sees the leader
as process 0 of as many as it has virtual devices.

Each library is changed when the script imports it, since it may set variables before that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shoal.common.spawn import hooks
from shoal.errors import UsageError
from shoal.training.adapters import set_up
from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.sharding.model import ShardedModel
from shoal.training.adapters.transformers import refusals
from shoal.training.adapters.virtual_devices import VirtualDevices
from shoal.training.data.inputs import check_count
from shoal.training.patching import around, replaced, require

VERSIONS = ">=5.27,<6"
_CURE = "`python -m shoal.transformers --virtual-devices {}`"

_Real = Callable[..., Any]


class _Installation:
    def __init__(self) -> None:
        self.adapter = Adapter.current()
        self.given: int | None = None

    @functools.cached_property
    def devices(self) -> VirtualDevices:
        return VirtualDevices(self.adapter, self.given, _CURE)

    @property
    def is_settled(self) -> bool:
        return "devices" in vars(self)


_installation: _Installation | None = None


def install(virtual_devices: int | None = None) -> None:
    """Call it in a script's first lines. Every Trainer then trains on the job's replicas, as if
    it had `virtual_devices` devices."""
    global _installation
    require("transformers", VERSIONS, "transformers")
    require("accelerate", ">=1.1,<2", "transformers")
    if virtual_devices is not None:
        check_count("virtual_devices", virtual_devices, 1)
    if _installation is None:
        it = _installation = _Installation()
        hooks.after_import({
            "accelerate.state": lambda module: _patch_accelerate(module.PartialState, it),
            "transformers.training_args": lambda m: _patch_arguments(m.TrainingArguments, it),
            "transformers.trainer": lambda module: _patch_trainer(module.Trainer, it),
            "transformers.modeling_utils": lambda m: _patch_model(m.PreTrainedModel, it.adapter),
            "peft.peft_model": lambda module: _patch_model(module.PeftModel, it.adapter),
        })  # fmt: skip
    known = _installation.devices.count if _installation.is_settled else _installation.given
    if virtual_devices and known and virtual_devices != known:
        raise UsageError(f"virtual_devices is given as {known} and as {virtual_devices}; keep one")
    _installation.given = virtual_devices or _installation.given


def _patch_accelerate(state: type, it: _Installation) -> None:
    adapter = it.adapter
    around(state, "default_device")(lambda *_: adapter.run.device)
    around(state, "wait_for_everyone")(lambda *_: adapter.from_leader("in wait_for_everyone"))
    for name in ("is_main_process", "is_local_main_process"):
        around(state, name)(lambda _, self: adapter.rank == 0 or vars(self).get("_is_all", False))
    for name in ("main_process_first", "local_main_process_first"):
        around(state, name)(lambda *_: set_up.taking_turns(adapter.run))


def _patch_arguments(arguments: type, it: _Installation) -> None:
    adapter, device = it.adapter, it.adapter.run.device
    around(arguments, "local_process_index")(lambda *_: adapter.rank)
    around(arguments, "n_gpu")(lambda *_: int(device.type != "cpu"))
    around(arguments, "main_process_first")(lambda *_, **__: set_up.taking_turns(adapter.run))

    @around(arguments, "__post_init__")
    def __post_init__(real: _Real, args: Any) -> None:
        refusals.check_arguments(args, device)
        args.ddp_backend = None
        _ = it.devices  # A numbered call, so every process makes it at the same place.
        real(args)

    @around(arguments, "device")
    def get_device(real: _Real, args: Any) -> torch.device:
        if real(args) != device and device.type != "cpu":  # It has just chosen the first GPU.
            torch.accelerator.set_device_index(device)
        return device

    @around(arguments, "process_index")
    def process_index(*_: Any) -> int:
        if it.is_settled:
            it.devices.note_reader("rank")
        return adapter.rank

    @around(arguments, "world_size")
    def world_size(*_: Any) -> int:
        it.devices.note_reader("size")
        return it.devices.count


def _patch_model(kind: type, adapter: Adapter) -> None:
    def on_the_leader(real: _Real, *args: Any, **kwargs: Any) -> Any:
        """As on rank 0 under DDP. A replica that is catching up has untrained weights."""
        return real(*args, **kwargs) if adapter.rank == 0 or adapter.is_setting_up else None

    for name in ("save_pretrained", "push_to_hub"):
        around(kind, name)(on_the_leader)


def _patch_trainer(kind: type, it: _Installation) -> None:
    from shoal.training.adapters.transformers.evaluation import evaluate
    from shoal.training.adapters.transformers.loop import TrainingLoop
    from shoal.training.adapters.transformers.trainer import AdaptedTrainer

    adapter = it.adapter
    if adapter.shards > 1:
        _patch_for_shards(kind, adapter)

    @around(kind, "__init__")
    def __init__(real: _Real, trainer: Any, *args: Any, **kwargs: Any) -> None:
        refusals.check_class(type(trainer), kind)
        if not adapter.driver and not adapter.holds(args[0] if args else kwargs.get("model")):
            adapter.release()
        subclasses = set(vars(trainer))
        real(trainer, *args, **kwargs)
        own = vars(trainer).keys() - subclasses
        trainer._shoal = AdaptedTrainer(adapter, it.devices, trainer, own)
        if precompute := getattr(trainer, "_precompute_ref_logps", None):
            trainer._precompute_ref_logps = _as_the_only_process(adapter)(precompute)

    def adapted(trainer: Any) -> AdaptedTrainer:
        if not hasattr(trainer, "_shoal"):
            raise UsageError(
                "this Trainer was made before shoal.transformers.install; call that first"
            )
        found: AdaptedTrainer = trainer._shoal
        return found

    @around(kind, "train")
    def train(
        real: _Real, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # Only a job that starts afresh loads it, and that is known once the loop is entered.
        adapted(trainer).start_from = resume_from_checkpoint
        return real(trainer, None, *args, **kwargs)

    @around(kind, "_inner_training_loop")
    def _inner_training_loop(_: _Real, trainer: Any, *__: Any, **options: Any) -> Any:
        refusals.check_trainer(trainer, options.get("trial"))
        return TrainingLoop(adapted(trainer), options.get("ignore_keys_for_eval")).run()

    @around(kind, "evaluation_loop")
    def evaluation_loop(real: _Real, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return evaluate(adapted(trainer), real, *args, **kwargs)

    @around(kind, "log")
    def log(real: _Real, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        adapted(trainer).log(logs, lambda values: real(trainer, values, *args, **kwargs))


def _patch_for_shards(kind: type, adapter: Adapter) -> None:
    from transformers import generation, trainer

    # It would group and clip the parameters in another way if some of them stay whole.
    vars(trainer)["has_mixed_dtensor"] = lambda _: False
    # So that a process goes on with `generate` until its replica's others have finished.
    vars(generation.utils)["_get_torch_distributed_world_size"] = lambda: adapter.shards
    around(kind, "_move_model_to_device")(lambda *_: None)  # Sharding does, block by block.

    @around(kind, "save_model")
    def save_model(real: _Real, self: Any, *args: Any, **kwargs: Any) -> None:
        sharded = ShardedModel.find(self.model)
        with adapter.alone():
            (sharded.on_the_leader(real) if sharded else real)(self, *args, **kwargs)


@contextlib.contextmanager
def _as_the_only_process(adapter: Adapter) -> Iterator[None]:
    """TRL has its main process write a cache that the others then read, and a newcomer may be on
    a host that lacks it."""
    from accelerate import PartialState

    with set_up.taking_turns(adapter.run), adapter.alone(), replaced(PartialState(), _is_all=True):
        yield
