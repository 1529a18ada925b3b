"""A tape and an optimizer that average their gradients over the ranks."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from shoal.errors import UsageError
from shoal.horovod.collectives.protocol import Op
from shoal.horovod.common.calls import Average
from shoal.horovod.common.process_sets import ProcessSet, global_process_set
from shoal.horovod.tensorflow import graphs
from shoal.horovod.tensorflow.compression import Compression, Compressor
from shoal.horovod.tensorflow.mpi_ops import grouped_allreduce, size_op

_LossScaler = keras.optimizers.LossScaleOptimizer
_scale_and_apply = _LossScaler.apply
_are_reduced = ContextVar("are_reduced", default=False)


@dataclass(frozen=True)
class _Reduction:
    compression: type[Compressor]
    sparse_as_dense: bool
    op: Op
    predivide: float
    process_set: ProcessSet
    scales_local: bool
    local: dict[int, Any] = field(default_factory=dict)
    """The variables whose gradients stay on their rank."""

    def __post_init__(self) -> None:
        if self.predivide != 1 and (self.op is not Average or self.predivide <= 0):
            raise UsageError("gradient_predivide_factor must be above 0, and needs op=Average")

    def keep_local(self, variable: Any) -> None:
        self.local[identity(variable)] = variable

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any] | None) -> list[Any]:
        if self.process_set.included() is False:
            return list(gradients)
        if not self.local:
            return self._reduce(gradients)
        pairs = [
            (g, identity(v) in self.local) for g, v in zip(gradients, variables or (), strict=True)
        ]
        shared = iter(self._reduce([gradient for gradient, is_local in pairs if not is_local]))
        return [self._scale(gradient) if is_local else next(shared) for gradient, is_local in pairs]

    def _scale(self, gradient: Any) -> Any:
        if gradient is None or not self.scales_local:
            return gradient
        size = size_op() if self.process_set is global_process_set else self.process_set.size()
        return tf.scalar_mul(1 / tf.cast(size, gradient.dtype), gradient)

    def _reduce(self, gradients: Sequence[Any]) -> list[Any]:
        present = [g for g in gradients if g is not None]
        reduced = iter(
            grouped_allreduce(
                list(map(tf.convert_to_tensor, present)) if self.sparse_as_dense else present,
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / self.predivide,
                postscale_factor=self.predivide,
                process_set=self.process_set,
                name="gradients",
            )
        )
        return [None if gradient is None else next(reduced) for gradient in gradients]


class DistributedGradientTape:
    """Stands in for the tape that it is given."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: type[Compressor] = Compression.none,
        sparse_as_dense: bool = False,
        op: Op = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: object = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self._tape = gradtape
        self._reduce = _Reduction(
            compression,
            sparse_as_dense,
            op,
            gradient_predivide_factor,
            process_set,
            scale_local_gradients,
        )

    def register_local_source(self, source: Any) -> None:
        self._reduce.keep_local(source)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._tape.gradient(target, sources, *args, **kwargs)
        return tf.nest.pack_sequence_as(
            own, self._reduce(tf.nest.flatten(own), tf.nest.flatten(sources))
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._tape.__exit__(*details)


def PartialDistributedGradientTape(
    gradtape: Any, *args: Any, local_layers: Any = None, **options: Any
) -> DistributedGradientTape:
    """The gradients of `local_layers` are not reduced."""
    tape = DistributedGradientTape(gradtape, *args, **options)
    for variable in _variables_of(local_layers):
        tape.register_local_source(variable)
    return tape


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A Keras optimizer, made distributed in place. It is saved as one of its original class."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        graphs.refuse(f"tf.compat.v1.train.{type(optimizer).__name__}")
    if not isinstance(optimizer, keras.Optimizer):
        raise UsageError(f"DistributedOptimizer takes a Keras 3 optimizer, not {optimizer!r}")
    reduce = _Reduction(
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        process_set,
        scale_local_gradients,
    )
    inner = optimizer.inner_optimizer if isinstance(optimizer, _LossScaler) else optimizer
    own, scale = getattr(inner, "_plain_class", type(inner)), 1
    if backward_passes_per_step > 1:
        if inner.built:
            raise UsageError(
                "backward_passes_per_step needs an optimizer that has yet to take a step"
            )
        inner.gradient_accumulation_steps = backward_passes_per_step
        scale = 1 if average_aggregated_gradients else backward_passes_per_step  # Keras averages.

    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        variables = trainable_variables or self._trainable_variables
        reduced = grads if _are_reduced.get() else reduce(list(grads), variables)
        if scale != 1:
            reduced = [None if g is None else tf.scalar_mul(scale, g) for g in reduced]
        return own.apply(self, reduced, trainable_variables)

    members: dict[str, Any] = {"apply": apply, "_reduce_over_ranks": reduce, "_plain_class": own}
    members["register_local_var"] = staticmethod(reduce.keep_local)
    inner.__class__ = type(own.__name__, (own,), members | {"__module__": own.__module__})
    # On the class, since `compile` makes a scaler of its own, later and out of our sight.
    _LossScaler.apply = _reduce_before_scaling
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any, *args: Any, local_layers: Any = None, **options: Any
) -> Any:
    """The gradients of `local_layers` are not reduced."""
    variables = _variables_of(local_layers)
    DistributedOptimizer(optimizer, *args, **options)
    for variable in variables:
        getattr(optimizer, "inner_optimizer", optimizer).register_local_var(variable)
    return optimizer


def identity(variable: Any) -> int:
    """The same for a Keras variable and TensorFlow's within it."""
    return id(variable._value if isinstance(variable, keras.Variable) else variable)


def _variables_of(layers: Any) -> list[Any]:
    given = list(layers) if isinstance(layers, Iterable) else [] if layers is None else [layers]
    for layer in given:
        if not isinstance(layer, keras.Layer):
            raise UsageError(f"local_layers takes Keras layers, not {layer!r}")
        if not layer.built:  # It has no variables yet, so they would all be reduced.
            raise UsageError(f"the local layer {layer.name} is not built; build or call it first")
    return [variable for layer in given for variable in layer.trainable_weights]


def _reduce_before_scaling(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
    """A loss scaler skips a step whose gradients overflow, so all ranks must show it the same."""
    reduce = getattr(self.inner_optimizer, "_reduce_over_ranks", None)
    if reduce is None:
        return _scale_and_apply(self, grads, trainable_variables)
    variables = trainable_variables or self._trainable_variables
    reduced, token = reduce(list(grads), variables), _are_reduced.set(True)
    try:
        return _scale_and_apply(self, reduced, trainable_variables)
    finally:
        _are_reduced.reset(token)
