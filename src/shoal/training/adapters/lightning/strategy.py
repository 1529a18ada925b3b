"""`ShoalStrategy`, through which a Lightning Trainer comes to run on the step's driver."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from shoal.common.spawn import hooks
from shoal.errors import UsageError
from shoal.training import clipping
from shoal.training.adapters import set_up
from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.lightning import evaluation, fit, refusals
from shoal.training.adapters.lightning.library import OTHER, SingleDeviceStrategy, call, pl
from shoal.training.adapters.lightning.reporting import Reporting
from shoal.training.adapters.sharding.model import ShardedModel
from shoal.training.adapters.virtual_devices import PerDevice, VirtualDevices
from shoal.training.data import seeding
from shoal.training.data.inputs import check_count
from shoal.training.patching import around, replaced

_CURE = "ShoalStrategy(virtual_devices={})"
_CHOSEN_SEEDS = range(2**32)
"""Torch's own seeds, and Shoal's, have 64 bits."""


class ShoalStrategy(SingleDeviceStrategy):
    """Trains on the job's replicas, as if on `virtual_devices` devices under DDP.

    It joins the job, unless the script has called `shoal.join`.
    """

    strategy_name = "shoal"

    def __init__(self, virtual_devices: int | None = None) -> None:
        pl.strategies.Strategy.__init__(self)
        if virtual_devices is not None:
            check_count("virtual_devices", virtual_devices, 1)
        self._given = virtual_devices
        is_seeded = torch.initial_seed() in _CHOSEN_SEEDS
        with seeding.preserved() if is_seeded else contextlib.nullcontext():
            self._adapter = Adapter.current()
        self._root_device = self._adapter.run.device
        self._reporting: Reporting | None = None
        self._device_in_hand: int | None = None
        self.num_nodes = 1

    def _settle(self, devices: Any, nodes: int) -> None:
        """With the arguments of `Trainer`."""
        count = len(devices) if isinstance(devices, list | tuple) else str(devices)
        given = self._given or (int(count) * nodes if str(count).isdigit() else None)
        self._devices = VirtualDevices(self._adapter, given, _CURE)
        self._note_the_seed()
        pl.utilities.rank_zero_only.rank = self._adapter.rank

    def _note_the_seed(self) -> None:
        if (seed := torch.initial_seed()) in _CHOSEN_SEEDS:
            self._adapter.add_to_the_seed(seed)

    # Who is who.

    @property
    def world_size(self) -> int:
        self._devices.note_reader("size")
        return self._devices.count

    @property
    def global_rank(self) -> int:
        """In a step it is the batch's device, so that no result follows the replica's rank."""
        self._devices.note_reader("rank")
        return self._adapter.rank if self._device_in_hand is None else self._device_in_hand

    @property
    def local_rank(self) -> int:
        if self._device_in_hand is None:
            return self._adapter.rank
        return self._device_in_hand % (self._devices.count // self.num_nodes)

    @property
    def is_global_zero(self) -> bool:
        return self._adapter.rank == 0

    # Setting a trainer up.

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        refusals.check(trainer, self._adapter)
        self._note_the_seed()
        if self._reporting is None:
            self._reporting = Reporting(self._adapter, trainer)
            self._take_the_loops(trainer)
        self._adapter.on_leading(self._reporting.take_over)

    def _take_the_loops(self, trainer: Any) -> None:
        fit.adapt(trainer)
        evaluation.adapt(trainer)
        trainer._data_connector.prepare_data = functools.partial(self._prepare_data, trainer)
        # Its handler would end this replica at once, where Shoal's lets it leave between steps.
        trainer._signal_connector.register_signal_handlers = lambda: None
        plugin = self.precision_plugin
        plugin.clip_grad_by_norm = lambda optimizer, norm: clipping.clip_grad_norm_(
            plugin.main_params(optimizer), norm, self._adapter.calls.sharding.join_rows
        )

    def _prepare_data(self, trainer: Any) -> None:
        for owner, call_hook in (
            (trainer.datamodule, call._call_lightning_datamodule_hook),
            (trainer.lightning_module, call._call_lightning_module_hook),
        ):
            if pl.utilities.model_helpers.is_overridden("prepare_data", owner):
                work = functools.partial(call_hook, trainer, "prepare_data")
                name = f"prepared-{self._adapter.calls.count}-{type(owner).__name__}"
                with self._adapter.alone():
                    set_up.once(self._adapter.run, name, work, per_host=owner.prepare_data_per_node)

    def model_to_device(self) -> None:
        """Lightning makes the optimizer only afterwards."""
        if self._adapter.shards == 1:
            super().model_to_device()
            return
        refusals.check_sharding(self.lightning_module, self._adapter)
        self._adapter.shard(self.lightning_module)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        if sharded := self._adapter.sharded:
            sharded.prepare(self.optimizers[0])

    def teardown(self) -> None:
        """Shards stay on their devices."""
        module = self.lightning_module
        with (
            replaced(module, cpu=lambda: module)
            if self._adapter.sharded
            else contextlib.nullcontext()
        ):
            super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        """Evaluation sees every batch, as on one device."""
        is_training = self.lightning_module.trainer.training
        return PerDevice(dataloader, self._devices.count if is_training else 1)

    # Steps that another replica may have computed.

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return evaluation.replay_or(self._adapter, super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return evaluation.replay_or(self._adapter, super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return evaluation.replay_or(self._adapter, super().predict_step, *args, **kwargs)

    # Collectives. Outside a batch, every replica has all the batches' results already.

    def barrier(self, name: str | None = None) -> None:
        self._adapter.from_leader("at a barrier")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._adapter.from_leader("in a broadcast", lambda: obj)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self._adapter.from_leader("deciding", lambda: bool(decision)))

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_a_training_step("reduce")
        return tensor

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        self._refuse_in_a_training_step("all_gather")
        return tensor[None] if self._devices.count > 1 else tensor

    def _refuse_in_a_training_step(self, name: str) -> None:
        if self._devices.count > 1 and self.lightning_module._current_fx_name == "training_step":
            raise UsageError(
                f"{name} in training_step needs all devices' batches at once; for a loss over the "
                "global batch, use step.backward_global on Shoal's loop"
            )

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        real, sharded = super().save_checkpoint, ShardedModel.find(self.lightning_module)

        def save() -> None:
            real(sharded.gather(checkpoint) if sharded else checkpoint, *args, **kwargs)

        self._adapter.change_files("saving", save)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._adapter.change_files(
            "removing a checkpoint", functools.partial(super().remove_checkpoint, filepath)
        )


@around(
    pl.trainer.connectors.accelerator_connector._AcceleratorConnector,
    "_check_device_config_and_set_final_flags",
)
def _take_the_devices(
    real: Callable[..., None], connector: Any, devices: Any, num_nodes: int
) -> None:
    """Lightning would refuse `devices=8` on a worker with one GPU before it asks its strategy."""
    strategy = connector._strategy_flag
    real(connector, devices=devices, num_nodes=num_nodes)
    if isinstance(strategy, ShoalStrategy):
        strategy._settle(devices, num_nodes)
        connector._devices_flag = 1
        if strategy._devices.count % num_nodes:
            connector._num_nodes_flag = 1


@around(pl.Trainer, "num_devices")
def _count_the_devices(real: Callable[..., int], trainer: Any) -> int:
    if isinstance(strategy := trainer.strategy, ShoalStrategy):
        return strategy._devices.count // strategy.num_nodes
    return real(trainer)


def _refuse_in_the_other_package(module: Any) -> None:
    @around(module._AcceleratorConnector, "__init__")
    def __init__(real: Callable[..., None], connector: Any, **options: Any) -> None:
        if isinstance(options.get("strategy"), ShoalStrategy):
            raise UsageError(
                f"ShoalStrategy was made for {pl.__name__}, and this Trainer is from {OTHER}; "
                "import only one of them, and before shoal.lightning"
            )
        real(connector, **options)


hooks.after_import(
    {f"{OTHER}.trainer.connectors.accelerator_connector": _refuse_in_the_other_package}
)
