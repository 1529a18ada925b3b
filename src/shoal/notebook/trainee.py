"""A model with its loss, optimizer and metrics, as the loop needs it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import UsageError

Metric = Callable[[Any, Any], Any]
"""Takes the model's output and the target."""
Predict = Callable[[Metric], Any]
"""Joins what that gives for each batch of the test set."""


def accuracy(output: Any, target: Any) -> Tensor | None:
    """None if this is no classification."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor) or output.ndim < 2:
        return None
    if (
        not target.is_floating_point()
        and target.numel() * output.shape[1] == output.numel() > target.numel()
    ):
        return (output.argmax(1).flatten() == target.flatten()).float().mean()
    return None


def named(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    by_name = {_name_of(metric): metric for metric in listed}
    if len(by_name) < len(listed):
        raise UsageError("two of the metrics have the same name; give them by name, in a dict")
    return by_name


def _name_of(metric: Any) -> Any:
    if isinstance(metric, str):
        return metric
    return getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)


class Trainee:
    """For a PyTorch model."""

    def __init__(self, model: Any, loss_function: Any, optimizer: Any, metrics: Any) -> None:
        self.model, self.loss_function, self.optimizer = model, loss_function, optimizer
        self._check()
        given = {"accuracy": accuracy} if metrics is None else named(metrics)
        self.metrics = {name: self._metric(metric) for name, metric in given.items()}

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.model
        return module

    @property
    def optimizer_state(self) -> Any:
        """With `state_dict` and `load_state_dict`."""
        return self.optimizer

    def move_to(self, device: torch.device) -> None:
        for part in (self.model, self.loss_function, *self.metrics.values()):
            if isinstance(part, nn.Module):
                part.to(device)
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # It follows the parameters.

    def tracked(self) -> dict[str, Any]:
        has_state = isinstance(self.loss_function, nn.Module) and self.loss_function.state_dict()
        extra = {"loss_function": self.loss_function} if has_state else {}
        return {"model": self.module, "optimizer": self.optimizer_state, **extra}

    def loss(self, output: Any, target: Any) -> Tensor:
        loss: Tensor = self.loss_function(output, target)
        return loss

    def measure(self, output: Any, target: Any) -> dict[str, float]:
        with torch.no_grad():
            values = {name: metric(output, target) for name, metric in self.metrics.items()}
        return {name: float(value) for name, value in values.items() if value is not None}

    def measure_whole_set(self, predict: Predict) -> dict[str, float]:
        """Those metrics that are not the mean of their batches' values."""
        return {}

    def step(self) -> None:
        self.optimizer.step()

    def _check(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise UsageError(
                f"the model is a {type(self.model).__name__}; it must be a torch.nn.Module, or a "
                "Keras 3 model with KERAS_BACKEND=torch set before Keras is imported"
            )
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise UsageError("the optimizer must be one of torch.optim, made for this model")
        own = set(map(id, self.model.parameters()))
        if not any(id(p) in own for group in self.optimizer.param_groups for p in group["params"]):
            raise UsageError("the optimizer was made for another model; make it again for this one")
        if not callable(self.loss_function) or isinstance(self.loss_function, type):
            raise UsageError(
                "the loss function must take (output, target), as F.cross_entropy does"
            )

    def _metric(self, metric: Any) -> Metric:
        if metric in ("accuracy", "acc"):
            return accuracy
        if not callable(metric):
            raise UsageError(f"the metric {metric!r} is not 'accuracy', nor a function")
        function: Metric = metric
        return function
