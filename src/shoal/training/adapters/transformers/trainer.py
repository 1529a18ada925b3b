"""What Shoal keeps beside one Trainer, in training and in evaluation."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderAdapter
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.effects import Effects, of_another_device
from shoal.training.adapters.transformers import refusals
from shoal.training.adapters.transformers.reporting import Reporting
from shoal.training.adapters.virtual_devices import VirtualDevices, data_of
from shoal.training.data.inputs import Data

_SET_BY_THE_LOOP = (
    *("_shoal", "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen", "model_preparation_time"),
)
_TRL_TOKENS = "_total_train_tokens"
"""TRL gathers this count from all devices."""


class AdaptedTrainer:
    def __init__(
        self, adapter: Adapter, devices: VirtualDevices, trainer: Any, own: Collection[str]
    ) -> None:
        """`own` are the attributes of Trainer itself, and not of a subclass."""
        self.adapter, self.devices, self.trainer = adapter, devices, trainer
        self.own = {*own, *_SET_BY_THE_LOOP}
        self.reporting = Reporting(adapter, trainer)
        self.start_from: Any = None
        self.effects = Effects([trainer], self.own)
        self._logs: list[dict[str, Any]] | None = None

    def shard(self) -> None:
        if self.adapter.shards > 1:
            refusals.check_sharding(self.trainer, is_strict=self.adapter.calls.is_deterministic)
            self.adapter.shard(self.trainer.model)

    def log(self, logs: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        if self._logs is None:
            write(logs)
            self.adapter.log(logs)
        else:
            self._logs.append(logs)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, Any]]:
        """Undoes what one batch does to the Trainer. `replay` does it on every replica."""
        control, record = vars(self.trainer.control), dict[str, Any]()
        before, self._logs = dict(control), []
        with self.effects.recording() as changes:
            yield record
        record["changes"], record["logs"], self._logs = changes, self._logs, None
        record["wishes"] = [name for name in control if control[name] and not before[name]]
        control.update(before)

    def replay(self, record: dict[str, Any], *, is_first_device: bool = True) -> None:
        trainer, changes = self.trainer, record["changes"]
        self.effects.apply(
            changes if is_first_device else of_another_device(changes, [_TRL_TOKENS])
        )
        for _, path, _ in changes:
            if path[1:2] == ("_metrics",) and path[-1] == "num_tokens":
                trainer._metrics[path[2]]["num_tokens"] = [getattr(trainer, _TRL_TOKENS)]
        for logs in record["logs"] if is_first_device else ():
            Trainer.log(trainer, logs)  # A subclass has had its say already.
        vars(trainer.control).update(dict.fromkeys(record["wishes"], True))


def data_of_prepared(loader: Any) -> Data:
    """Accelerate's wrapper holds a DataLoader with the sampler that Trainer would follow."""
    plain = loader.base_dataloader if issubclass(type(loader), DataLoaderAdapter) else loader
    seeding = getattr(getattr(plain, "worker_init_fn", None), "func", None)
    return data_of(plain, seeds_its_workers=seeding is seed_worker)
