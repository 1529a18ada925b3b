"""`horovod.tensorflow.keras.callbacks`."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import keras

from shoal.errors import UsageError
from shoal.horovod.common import basics, calls
from shoal.horovod.tensorflow.elastic import all_variables
from shoal.horovod.tensorflow.gradients import identity
from shoal.horovod.tensorflow.mpi_ops import broadcast_variables

Logs = dict[str, Any] | None


class _Callback(keras.callbacks.Callback):  # type: ignore[misc]
    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # XLA cannot call into Python, and on a GPU it is Keras's default.
        model.jit_compile = False


class BroadcastGlobalVariablesCallback(_Callback):
    """Before the first step; or after it, for a model that is only built by that."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local = set(map(identity, local_variables or ()))

    def register_local_var(self, var: Any) -> None:
        self._local.add(identity(var))

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.model.built and not self.broadcast_done:
            variables = all_variables(self.model, self.model.optimizer)
            shared = [variable for variable in variables if identity(variable) not in self._local]
            broadcast_variables(shared, self.root_rank)
            self.broadcast_done = True

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.on_train_begin()


class MetricAverageCallback(_Callback):
    """It must come before the callbacks that read the metrics."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        own = {
            name: value for name, value in (logs or {}).items() if isinstance(value, numbers.Real)
        }
        everyones = calls.allgather_object(own, "metrics")
        for name in own:
            values = [theirs[name] for theirs in everyones if name in theirs]
            (logs or {})[name] = sum(values) / len(values)


class LearningRateScheduleCallback(_Callback):
    """Sets the rate to `initial_lr` times a multiplier, from `start_epoch` until `end_epoch`.

    Keras 3 compiles an optimizer's momentum in, so `momentum_correction` has no effect.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = multiplier if callable(multiplier) else lambda _: multiplier
        self.staircase = staircase or not callable(multiplier)
        self.steps_per_epoch, self.current_epoch = steps_per_epoch, 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase or batch == 0:
            position = epoch if self.staircase else epoch + batch / self._steps()
            self.model.optimizer.learning_rate = self.initial_lr * self.multiplier(position)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)

    def _steps(self) -> int:
        if not (steps := self.steps_per_epoch or self.params.get("steps")):
            raise UsageError(f"{type(self).__name__} needs steps_per_epoch for this dataset")
        return int(steps)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done, least = (epoch + 1 / self._steps()) / warmup_epochs, 1 / basics.size()
            return least + done * (1 - least)

        super().__init__(initial_lr, multiplier, 0, warmup_epochs, False, False, steps_per_epoch)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and basics.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self.initial_lr:g}.")
