"""The progress bar and the trackers of `report_to`, which only the leader has open."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, logging
from transformers.integrations import integration_utils as trackers

from shoal.training.adapters.adapter import Adapter

_CONTINUED = (trackers.TensorBoardCallback, trackers.WandbCallback, trackers.MLflowCallback)


class Reporting:
    def __init__(self, adapter: Adapter, trainer: Any) -> None:
        self.runs: dict[str, Any] = {}
        """The first leader's log level, and what names its run to each tracker."""
        self.on_taking_over: Callable[[], None] | None = None
        """Set during training."""
        self._adapter, self._trainer = adapter, trainer
        self._has_led = adapter.leads

    @property
    def callbacks(self) -> list[Any]:
        return list(filter(reports, self._trainer.callback_handler.callbacks))

    def begin(self, begin: Callable[[], None]) -> None:
        """`begin` calls `on_train_begin`, in which the trackers open their runs."""
        if self._adapter.leads:
            self._name_the_runs()
        begin()
        if self._adapter.leads:
            self._read_the_runs()

    def take_over(self) -> None:
        trainer = self._trainer
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = True
        if self._has_led:
            self._name_the_runs()  # An evaluation before the training opens them too.
            return
        self._has_led = True
        logging.set_verbosity(self.runs.get("verbosity", logging.get_verbosity()))
        if trainer.args.push_to_hub:
            trainer.init_hf_repo()
        for callback in self.callbacks:
            if getattr(callback, "_initialized", False):  # As a follower, with no run.
                callback._initialized = False
        self.begin(self.on_taking_over or (lambda: None))

    def _name_the_runs(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, trackers.WandbCallback) and "wandb" in self.runs:
                os.environ.update(WANDB_RUN_ID=self.runs["wandb"], WANDB_RESUME="allow")
            elif isinstance(callback, trackers.TensorBoardCallback):
                default = str(Path(self._trainer.args.output_dir, trackers.default_logdir()))
                folder = callback.logging_dir or default
                callback.logging_dir = self.runs.setdefault("tensorboard", folder)
            elif isinstance(callback, trackers.MLflowCallback) and "mlflow" in self.runs:
                os.environ["MLFLOW_RUN_ID"] = self.runs["mlflow"]

    def _read_the_runs(self) -> None:
        self.runs["verbosity"] = logging.get_verbosity()
        for callback in self.callbacks:
            if isinstance(callback, trackers.MLflowCallback):
                if run := callback._ml_flow.active_run():
                    self.runs["mlflow"] = run.info.run_id
            elif isinstance(callback, trackers.WandbCallback):
                if run := callback._wandb.run:
                    self.runs["wandb"] = run.id
            elif not isinstance(callback, (*_CONTINUED, ProgressCallback, PrinterCallback)):
                self._adapter.run._note(
                    f"warning: {type(callback).__name__} begins a new run whenever the leader "
                    "changes, unless its own settings name one"
                )


def reports(callback: object) -> bool:
    """Such a callback has no say in the training, and its state belongs to its process."""
    is_a_tracker = any(kind.__module__ == trackers.__name__ for kind in type(callback).__mro__)
    return is_a_tracker or isinstance(callback, ProgressCallback | PrinterCallback)
