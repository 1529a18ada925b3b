"""A Lightning Trainer's progress, for newcomers and checkpoints."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.carried import CarriedState
from shoal.training.adapters.lightning.batches import LOG_OPTIONS, Batches
from shoal.training.adapters.lightning.library import MODULES_OWN
from shoal.training.data.inputs import Data
from shoal.training.patching import replaced

_OF_THE_CONNECTOR = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_current_fx", "_first_loop_iter"),
)
_OF_A_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


class FitProgress(CarriedState):
    def __init__(self, adapter: Adapter, trainer: Any, batches: Batches, data: Data) -> None:
        self._trainer, self._metrics, self.callbacks = trainer, batches.metrics, batches.callbacks
        owners = {"module": trainer.lightning_module} | batches.metrics.by_path
        super().__init__(adapter.calls.manager.job.state, owners, self.callbacks, MODULES_OWN, data)
        loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        optimizer = epoch_loop.automatic_optimization.optim_progress.optimizer
        counters = [
            *(loop.epoch_progress, epoch_loop.batch_progress, epoch_loop.scheduler_progress),
            *(epoch_loop.val_loop.batch_progress, optimizer.step, optimizer.zero_grad),
        ]
        self._trackers = [t for counter in counters for t in (counter.total, counter.current)]
        self._opening: list[dict[str, int]] | None = None

    @contextlib.contextmanager
    def as_of_now(self) -> Iterator[None]:
        """For a step. A checkpoint from before its commit has the counters as it found them."""
        self._opening = [dict(vars(tracker)) for tracker in self._trackers]
        yield
        self._opening = None

    def progress(self) -> dict[str, Any]:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        return {
            "counters": self._opening or [vars(tracker) for tracker in self._trackers],
            "steps": epoch_loop._batches_that_stepped,
            "has_validated": epoch_loop.val_loop._has_run,
            "should_stop": bool(trainer.should_stop),
            "connector": {n: getattr(trainer._logger_connector, n) for n in _OF_THE_CONNECTOR},
            "results": list(map(self._describe, epoch_loop._results.values())),
            "states": {_key_of(each): each.state_dict() for each in self._stateful()},
        }

    def load_progress(self, progress: dict[str, Any]) -> None:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        for tracker, counts in zip(self._trackers, progress["counters"], strict=True):
            vars(tracker).update(counts)
        epoch_loop._batches_that_stepped = progress["steps"]
        epoch_loop.val_loop._has_run, trainer.should_stop = (
            progress["has_validated"],
            progress["should_stop"],
        )
        epoch_loop._results.clear()
        for result in progress["results"]:
            self._restore(epoch_loop._results, result)
        vars(trainer._logger_connector).update(progress["connector"])
        for each in self._stateful():
            if state := progress["states"].get(_key_of(each)):
                each.load_state_dict(state)

    def _stateful(self) -> list[Any]:
        return [*self.callbacks, *filter(None, [self._trainer.datamodule])]

    def _describe(self, result: Any) -> dict[str, Any]:
        """What `self.log` has gathered under one name in this epoch."""
        meta, table = result.meta, vars(result)
        path = None if result.is_tensor else self._metrics.path_of(result.value)
        options = {name: getattr(meta, name) for name in (*LOG_OPTIONS, "logger", "enable_graph")}
        options["rank_zero_only"] = meta.sync.rank_zero_only  # A later call must have the same.
        return {
            "key": (meta.fx, meta.name),
            "metric": path,
            "options": options | {"reduce_fx": meta.reduce_fx.__name__},
            "values": {n: table[n] for n in _OF_A_RESULT[bool(path) :] if n in table},
        }

    def _restore(self, results: Any, result: dict[str, Any]) -> None:
        path, sync = result["metric"], self._trainer.strategy.reduce
        value = self._metrics.by_path[path] if path else result["values"]["value"]
        with replaced(results, dataloader_idx=None):
            results.log(*result["key"], value, batch_size=1, sync_dist_fn=sync, **result["options"])
        vars(results[".".join(result["key"])]).update(result["values"])


def _key_of(stateful: Any) -> str:
    return getattr(stateful, "state_key", "the data module")
