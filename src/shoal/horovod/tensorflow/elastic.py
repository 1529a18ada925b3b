"""`horovod.tensorflow.elastic`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shoal.horovod.common.elastic import ObjectState, State, run
from shoal.horovod.tensorflow import graphs
from shoal.horovod.tensorflow.mpi_ops import broadcast_variables

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    def __init__(
        self, variables: Iterable[Any] | None = None, session: object = None, **kwargs: Any
    ) -> None:
        if variables is None or session is not None:
            graphs.refuse("a TensorFlowState without `variables`")
        super().__init__(**kwargs)
        self.variables = list(variables)
        self.save()

    def save(self) -> None:
        self._saved_values = [(variable, tf.identity(variable)) for variable in self._variables()]
        super().save()

    def restore(self) -> None:
        for variable, value in self._saved_values:
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(self._variables(), root_rank=0)
        super().sync()

    def _export(self) -> dict[str, Any]:
        tensors = [tf.io.serialize_tensor(value).numpy() for _, value in self._saved_values]
        return super()._export() | {"variables": tensors}

    def _import(self, commit: dict[str, Any]) -> None:
        self._saved_values = [
            (variable, tf.io.parse_tensor(data, variable.dtype))
            for variable, data in zip(self._variables(), commit["variables"], strict=True)
        ]
        super()._import(commit)

    def _variables(self) -> list[Any]:
        return self.variables


class TensorFlowKerasState(TensorFlowState):
    def __init__(
        self, model: Any, optimizer: Any = None, backend: object = None, **kwargs: Any
    ) -> None:
        self.model, self.optimizer = model, optimizer or getattr(model, "optimizer", None)
        super().__init__([], **kwargs)

    def _variables(self) -> list[Any]:
        return all_variables(self.model, self.optimizer)


def all_variables(model: Any, optimizer: Any) -> list[Any]:
    """An optimizer makes its own at its first step, which a newcomer has yet to take."""
    if optimizer is None:
        return list(model.weights)
    if model.weights and not optimizer.built:
        optimizer.build(model.trainable_variables)
    return [*model.weights, *optimizer.variables]
