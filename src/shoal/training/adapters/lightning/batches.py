"""Computing a batch on one replica, and having every replica see what it did."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.training.adapters.effects import Effects, of_another_device
from shoal.training.adapters.inspection import reads_argument
from shoal.training.adapters.lightning.library import MODULES_OWN, ResultCollection, call, pl
from shoal.training.adapters.lightning.metrics import Metrics
from shoal.training.patching import replaced

Record = dict[str, Any]

LOG_OPTIONS = ("prog_bar", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


class Batches:
    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        self.callbacks = [
            c for c in trainer.callbacks if not isinstance(c, pl.callbacks.ProgressBar)
        ]
        held = {
            f"{number}.{name}": value
            for number, callback in enumerate(self.callbacks)
            for name, value in vars(callback).items()
            if isinstance(value, nn.Module)
        }
        self.metrics = Metrics(held | {"module": module})
        own = [c for c in self.callbacks if not type(c).__module__.startswith(pl.__name__)]
        self.effects = Effects([module, *own], MODULES_OWN)

    def transfer(self, batch: Any, loader: int = 0) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
        return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)

    def find_reader(self, hook: str, position: int) -> str | None:
        """The first such hook that reads its argument at `position`, counted as a module's."""
        for owner in (self._trainer.lightning_module, *self._trainer.callbacks):
            if reads_argument(getattr(owner, hook), position + 2 * isinstance(owner, pl.Callback)):
                return f"{type(owner).__name__}.{hook}"
        return None

    @contextlib.contextmanager
    def recording(
        self, loop: Any, data: Any, *, device: int = 0, loader: int = 0
    ) -> Iterator[tuple[Any, Record]]:
        """Yields the batch on its device, and a record that is filled on the way out."""
        trainer, logs, record = self._trainer, _Logs(self.metrics), Record()
        stop, connector = trainer.should_stop, trainer._logger_connector
        with (
            replaced(loop, _results=logs),
            replaced(trainer.strategy, _device_in_hand=device),
            replaced(connector, _current_fx=connector._current_fx),
            self.effects.recording() as record["changes"],
            self.metrics.recording() as record["metrics"],
        ):
            logs.batch = self.transfer(data, loader)
            yield logs.batch, record
        record["logs"], record["stops"], trainer.should_stop = (
            logs.entries,
            trainer.should_stop,
            stop,
        )

    def replay(self, records: list[Record]) -> None:
        """Of one batch on each device. They are logged as one, as with `sync_dist=True`."""
        together: dict[object, list[Record]] = {}
        self.metrics.apply([record["metrics"] for record in records])
        for device, record in enumerate(records):
            self.effects.apply(
                of_another_device(record["changes"]) if device else record["changes"]
            )
            self._trainer.should_stop |= record["stops"]
            for entry in record["logs"]:
                together.setdefault(entry["key"], []).append(entry)
        module = self._trainer.lightning_module
        for entries in together.values():
            (hook, name, _), options = entries[0]["key"], entries[0]["options"]
            value, sizes = _reduce(entries), sum(entry["size"] for entry in entries)
            if path := entries[0]["metric"]:
                metric = self.metrics.by_path[path]
                metric._forward_cache, value = value, metric
            with replaced(module, _current_fx_name=hook):
                module.log(name, value, batch_size=sizes, **options)


class _Logs(ResultCollection):
    """Stands in for a loop's results, and only takes notes."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__(training=False)
        self.entries: list[Record] = []
        self.batch_size: int | None = None
        self._metrics = metrics

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **given: Any) -> None:
        options = {option: given[option] for option in LOG_OPTIONS}
        reduction = getattr(given["reduce_fx"], "__name__", given["reduce_fx"]).lower()
        options |= {"reduce_fx": reduction, "logger": None if given["logger"] else False}
        path, size = None, given["batch_size"] or 1
        if not isinstance(value, Tensor):
            if not (path := self._metrics.path_of(value)):
                raise UsageError(f"the metric logged as {name} must be built before the first step")
            value = value._forward_cache
        elif given["on_epoch"] and reduction in ("mean", "avg") and not given["batch_size"]:
            size = self.batch_size = self.batch_size or pl.utilities.data.extract_batch_size(
                self.batch
            )
        repeats = sum(entry["key"][:2] == (fx, name) for entry in self.entries)
        self.entries.append({
            "key": (fx, name, repeats),
            "value": value.detach() if isinstance(value, Tensor) else None,
            "metric": path,
            "size": size,
            "options": options,
        })  # fmt: skip


def _reduce(entries: list[Record]) -> Tensor | None:
    found = [entry for entry in entries if entry["value"] is not None]
    if len(found) < 2:
        return found[0]["value"] if found else None
    values = torch.stack([entry["value"] for entry in found])
    if (how := found[0]["options"]["reduce_fx"]) not in ("mean", "avg"):
        reduced: Tensor = getattr(values, how)()
        return reduced
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sizes = values.new_tensor([entry["size"] for entry in found])
    return (values.movedim(0, -1) * sizes).sum(-1) / sizes.sum()
