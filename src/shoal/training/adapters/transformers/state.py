"""A Trainer's progress, for newcomers and checkpoints."""

import json
from typing import Any

from shoal.training.adapters.carried import CarriedState
from shoal.training.adapters.transformers.reporting import reports
from shoal.training.adapters.transformers.trainer import AdaptedTrainer
from shoal.training.data.inputs import Data

_OF_THE_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint", "stateful_callbacks"),
)
"""Its other fields follow from the script's arguments."""
_OF_THE_TRAINER = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


class TrainerProgress(CarriedState):
    def __init__(self, adapted: AdaptedTrainer, data: Data) -> None:
        self._trainer, self._reporting = adapted.trainer, adapted.reporting
        self.callbacks = [c for c in self._trainer.callback_handler.callbacks if not reports(c)]
        self._config: Any = getattr(self._trainer.model, "config", None)
        tracked = adapted.adapter.calls.manager.job.state
        super().__init__(tracked, {"trainer": self._trainer}, self.callbacks, adapted.own, data)

    def progress(self) -> dict[str, Any]:
        state = {name: getattr(self._trainer.state, name) for name in _OF_THE_STATE}
        return {
            "state": json.dumps(state, default=str),
            "trainer": {name: getattr(self._trainer, name) for name in _OF_THE_TRAINER},
            "runs": self._reporting.runs,
            "problem_type": getattr(self._config, "problem_type", None),
        }

    def load_progress(self, progress: dict[str, Any]) -> None:
        vars(self._trainer.state).update(json.loads(progress["state"]))
        vars(self._trainer).update(progress["trainer"])
        self._reporting.runs = progress["runs"]
        # A classifier infers it in its first forward pass, and it is saved with the model.
        if progress["problem_type"]:
            self._config.problem_type = progress["problem_type"]

    def fingerprint(self) -> object:
        return super().fingerprint(), len(self._trainer.state.log_history)
