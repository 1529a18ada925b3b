"""`horovod.tensorflow.keras.elastic`."""

from typing import Any

from shoal.horovod.common.elastic import run
from shoal.horovod.tensorflow.elastic import TensorFlowKerasState as KerasState
from shoal.horovod.tensorflow.keras.callbacks import Logs, _Callback

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class _StateCallback(_Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_StateCallback):
    """Commits every `batches_per_commit` batches, and at the end of each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit, self._batches = batches_per_commit, 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0  # As on a newcomer.

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Keeps `state.batch`, the batches done in this epoch. Keras 3 lets no callback shorten an
    epoch, so one that a change interrupts runs its full number of steps again."""

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._done_before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._done_before + batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Keeps `state.epoch`, the epochs done over all calls of `fit`."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
