"""Keras 3 on the torch backend."""

import pickle
from dataclasses import dataclass
from typing import Any

import keras
import torch
from keras.src.losses.losses import LossFunctionWrapper
from torch import Tensor, nn

from shoal.errors import UsageError
from shoal.notebook.trainee import Metric, Predict, Trainee, accuracy


class KerasTrainee(Trainee):
    def __init__(
        self, model: Any, loss: Any, optimizer: Any, metrics: Any, custom: dict[str, Any] | None
    ) -> None:
        try:
            with keras.saving.custom_object_scope(custom or {}):
                super().__init__(
                    model, keras.losses.get(loss), keras.optimizers.get(optimizer), metrics
                )
        except ValueError as error:
            raise UsageError(str(error)) from error
        self._custom, self._given_metrics = custom or {}, metrics
        self._module, self._loss = _Module(model), self.loss_function
        if not isinstance(self._loss, keras.losses.Loss):  # Or (B,) and (B, 1) would broadcast.
            self._loss = LossFunctionWrapper(self._loss, reduction=None)
        if not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keras pickles by name, so the classes from cells must arrive before it reads the rest."""
        parts = [*self.model._flatten_layers(), self.optimizer, self.loss_function]
        custom = {
            type(p).__name__: type(p)
            for p in parts
            if not type(p).__module__.startswith(("keras.", "builtins"))
        }
        optimizer = keras.optimizers.serialize(self.optimizer), self.optimizer_state.state_dict()
        rest = optimizer, self.loss_function, self._given_metrics
        return _rebuild, (custom | self._custom, pickle.dumps(self.model), *rest)

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def optimizer_state(self) -> "_Variables":
        return _Variables(self.optimizer.variables)

    def move_to(self, device: torch.device) -> None:
        """Keras has put its variables on the current device."""

    def loss(self, output: Any, target: Any) -> Tensor:
        loss: Tensor = self._loss(target, output).mean() + sum(self.model.losses)
        return loss

    def measure_whole_set(self, predict: Predict) -> dict[str, float]:
        """A Keras metric's variables add up over batches, and its results need not."""
        metrics = {
            name: wrapper.metric
            for name, wrapper in self.metrics.items()
            if isinstance(wrapper, _OfOneBatch) and _is_no_mean(wrapper.metric)
        }

        def count(output: Any, target: Any) -> Any:
            self.measure(output, target)
            counts = {
                name: tuple(v.value[None].clone() for v in metric.variables)
                for name, metric in metrics.items()
            }
            return counts, output[:1], target[:1]

        if not metrics:
            return {}
        counts, output, target = predict(count)
        self.measure(output[:1], target[:1])  # Some make their variables on first use.
        for name, metric in metrics.items():
            for variable, by_batch in zip(metric.variables, counts[name], strict=True):
                variable.assign(by_batch.sum(0))
        return {name: float(metric.result().mean()) for name, metric in metrics.items()}

    def step(self) -> None:
        variables = self.model.trainable_variables
        with torch.no_grad():
            self.optimizer.apply([variable.value.grad for variable in variables], variables)

    def _check(self) -> None:
        if keras.backend.backend() != "torch":
            raise UsageError(
                "set KERAS_BACKEND=torch before Keras is imported; Shoal trains on that"
            )
        if not self.model.built:
            raise UsageError("the Keras model has no weights yet; give it an Input, or call build")

    def _metric(self, metric: Any) -> Metric:
        if metric in ("accuracy", "acc", accuracy):
            return _accuracy
        return _OfOneBatch(keras.metrics.get(metric))


def _rebuild(
    custom: dict[str, Any], model: bytes, optimizer: Any, loss: Any, metrics: Any
) -> KerasTrainee:
    with keras.saving.custom_object_scope(custom):
        made = pickle.loads(model), loss, keras.optimizers.deserialize(optimizer[0]), metrics
        trainee = KerasTrainee(*made, custom)
    trainee.optimizer_state.load_state_dict(optimizer[1])
    return trainee


def _accuracy(output: Tensor, target: Tensor) -> Tensor | None:
    is_one_hot = output.shape == target.shape and output.shape[-1] > 1
    if output.numel() == target.numel() and not is_one_hot:
        return ((output.flatten() > 0.5) == target.flatten().bool()).float().mean()
    return accuracy(output.movedim(-1, 1), target.argmax(-1) if is_one_hot else target)


@dataclass(frozen=True)
class _OfOneBatch:
    metric: Any

    def __call__(self, output: Any, target: Any) -> Any:
        if isinstance(self.metric, keras.metrics.Metric):
            self.metric.reset_state()
        return self.metric(target, output).mean()


def _is_no_mean(metric: Any) -> bool:
    return isinstance(metric, keras.metrics.Metric) and (
        type(metric).result is not keras.metrics.Mean.result
    )


class _Module(nn.Module):
    """Keras makes all its variables parameters. Here those that a forward pass changes are
    buffers over the same memory, and its own seeds follow torch's, which Shoal sets."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self)["keras_model"] = model  # Not a submodule.
        self._seeds = [v.value.data for v in model.variables if v.name == "seed_generator_state"]
        for number, variable in enumerate(model.weights):
            if variable.trainable:
                self.register_parameter(f"{number}_{variable.name}", variable.value)
            else:
                self.register_buffer(f"{number}_{variable.name}", variable.value.data)

    def forward(self, features: Any) -> Any:
        for seed in self._seeds:
            seed.copy_(torch.randint(1 << 30, seed.shape))
        return vars(self)["keras_model"](features, training=self.training)


class _Variables:
    def __init__(self, variables: list[Any]) -> None:
        self._variables = variables

    def state_dict(self) -> dict[int, Tensor]:
        return {number: v.value.detach() for number, v in enumerate(self._variables)}

    def load_state_dict(self, state: dict[int, Tensor]) -> None:
        for number, variable in enumerate(self._variables):
            variable.assign(state[number])
