"""Users' callbacks and loggers, in both generations of the API."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from shoal.errors import UsageError
from shoal.training.state import codec


class Callback:
    """Runs on every replica, so it may change the optimizer. Epochs count from 0, and only
    the leader's is told to save the model."""

    model: Any
    params: dict[str, Any]
    """Has `epochs` and `optimizer`."""

    def on_epoch_begin(self, epoch: int) -> None:
        pass

    def on_epoch_end(self, epoch: int, save_model: bool = False) -> None:
        pass


class LoggerCallback:
    """A base for loggers, which need none. Each method is optional, in either form."""


class EpochPrinter:
    """The driver's logger, where the user gives none."""

    def log_test_metrics(self, metrics: Mapping[str, float], _iteration: int, epoch: int) -> None:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        print(f"after epoch {epoch + 1}, on the test set: {figures}", flush=True)


class CallbackState:
    """The attributes of a callback that can be tracked, so that a newcomer's is in step."""

    def __init__(self, callback: object) -> None:
        self._attributes = vars(callback)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in self._attributes.items():
            if (
                name not in ("model", "params")
                and not hasattr(value, "parameters")
                and not hasattr(value, "param_groups")
            ):
                with contextlib.suppress(UsageError):
                    plain = value.state_dict() if hasattr(value, "load_state_dict") else value
                    codec.encode(plain, (), lambda *_: 0)
                    state[name] = plain
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if hasattr(own := self._attributes.get(name), "load_state_dict"):
                own.load_state_dict(value)  # type: ignore[union-attr]
            else:
                self._attributes[name] = value


class Logger:
    """Calls a user's logger, if there is one, in the form that it takes."""

    def __init__(self, logger: object | None) -> None:
        self._logger = logger

    def tell(self, method: str, *arguments: object) -> None:
        if call := getattr(self._logger, method, None):
            call(*arguments)

    def train(self, metrics: Mapping[str, float], iteration: int, epoch: int, workers: int) -> None:
        self._log("log_train_metrics", metrics, iteration, (iteration, epoch, workers))

    def test(self, metrics: Mapping[str, float], iteration: int, epoch: int) -> None:
        self._log("log_test_metrics", metrics, iteration, (0, epoch))

    def _log(
        self, method: str, metrics: Mapping[str, float], batches: int, rest: tuple[int, ...]
    ) -> None:
        if (call := getattr(self._logger, method, None)) is None:
            return
        first = next(iter(inspect.signature(call).parameters), "")
        if "loss" in first.lower():  # The older form: loss, a percentage, and batches done.
            call(metrics["loss"], 100 * metrics.get("accuracy", float("nan")), batches)
        else:
            call(dict(metrics), *rest)


class Driver:
    """Turns the job's metrics into what the driver's logger sees: the epoch's running averages."""

    def __init__(self, logger: object | None) -> None:
        self.logger = Logger(logger)
        self._epoch, self._sums, self._samples = -1, dict[str, float](), 0
        self._position = (-1, True)

    def take(self, record: Mapping[str, Any]) -> None:
        is_a_test = "test_loss" in record
        if "epoch" not in record or (record["step"], is_a_test) <= self._position:
            return  # Steps are logged again after a resumption.
        self._position, epoch = (record["step"], is_a_test), record["epoch"]
        metrics = {
            name.removeprefix("test_"): float("nan") if value is None else value
            for name, value in record.items()
            if name not in ("step", "epoch", "iteration", "samples", "workers")
        }
        if is_a_test:
            self.logger.test(metrics, record["iteration"], epoch)
            return
        if epoch != self._epoch:
            self._epoch, self._sums, self._samples = epoch, {}, 0
        self._samples += record["samples"]
        for name, value in metrics.items():
            self._sums[name] = self._sums.get(name, 0.0) + value * record["samples"]
        means = {name: total / self._samples for name, total in self._sums.items()}
        self.logger.train(means, record["iteration"], epoch, record["workers"])
