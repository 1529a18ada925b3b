"""The loggers and the progress bar, which only the leader has open."""

import csv
import functools
import io
from collections.abc import Callable
from typing import Any

from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.lightning.library import pl

_CALL = "opening the loggers"


class Reporting:
    def __init__(self, adapter: Adapter, trainer: Any) -> None:
        self.on_taking_over: Callable[[], None] = lambda: None
        self._adapter, self._trainer = adapter, trainer
        runs = adapter.call(
            _CALL, lambda _: adapter.from_leader(_CALL, self._open), may_regroup=False
        )
        for logger, run in zip(trainer.loggers, runs, strict=False):
            vars(logger).update(run)
            if isinstance(logger, pl.loggers.WandbLogger):
                logger._wandb_init["id"] = logger._id
        self._has_led = adapter.leads
        connector = trainer._logger_connector
        connector.log_metrics = functools.partial(self._log, connector.log_metrics)

    def take_over(self) -> None:
        pl.utilities.rank_zero_only.rank = 0
        if not self._has_led:
            self._has_led = True
            for logger in self._trainer.loggers:
                if isinstance(logger, pl.loggers.CSVLogger):
                    _reopen(logger)
            self.on_taking_over()

    def _open(self) -> list[dict[str, Any]]:
        pl.utilities.rank_zero_only.rank = 0
        return [self._name_the_run(logger) for logger in self._trainer.loggers]

    def _name_the_run(self, logger: Any) -> dict[str, Any]:
        """The attributes with which another process's logger goes on with this one's run."""
        if isinstance(logger, pl.loggers.WandbLogger):
            return {"_id": logger.experiment.id}
        if isinstance(logger, pl.loggers.MLFlowLogger):
            return {"_run_id": logger.run_id, "_experiment_id": logger.experiment_id}
        if isinstance(logger, pl.loggers.TensorBoardLogger | pl.loggers.CSVLogger):
            return {"_version": logger.version}
        if not isinstance(logger, pl.loggers.logger.DummyLogger):
            self._adapter.run._note(
                f"warning: {type(logger).__name__} begins a new run whenever the leader changes, "
                "unless its own settings name one"
            )
        return {}

    def _log(
        self, real: Callable[..., None], metrics: dict[str, Any], step: int | None = None
    ) -> None:
        real(metrics, step=step)
        self._adapter.log(metrics)


def _reopen(logger: Any) -> None:
    """Opening it would delete the rows of the leaders before this one."""
    files, path = logger._fs, f"{logger.log_dir}/metrics.csv"
    aside = f"{path}.kept"
    if files.exists(path):
        files.mv(path, aside)
    writer = logger.experiment
    if files.exists(aside):
        files.mv(aside, path)
        writer.metrics_keys = next(csv.reader(io.StringIO(files.read_text(path))), [])
