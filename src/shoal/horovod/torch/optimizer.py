"""An optimizer that averages its gradients over the ranks."""

import contextlib
import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.errors import UsageError
from shoal.horovod.collectives.protocol import Op
from shoal.horovod.common import calls
from shoal.horovod.common.calls import Adasum, Average
from shoal.horovod.common.process_sets import ProcessSet, global_process_set
from shoal.horovod.torch.buckets import Reducer, Settings, into_buckets
from shoal.horovod.torch.compression import Compression, Compressor

O = TypeVar("O", bound=Optimizer)  # noqa: E741


class _DistributedOptimizer(Optimizer):
    """Stands in front of the wrapped optimizer's class. Programs import it by this name."""

    _reducer: Reducer
    _is_synchronized = _skips = False

    def _begin(self, names: dict[Tensor, str], settings: Settings) -> None:
        self._reducer = Reducer(names, settings)
        self._reducer.watch(_parameters(self))

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.settings.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._reducer.settings = dataclasses.replace(self._reducer.settings, passes=passes)

    def synchronize(self) -> None:
        """Wait for the gradients, to clip or unscale them; then step under `skip_synchronize`."""
        self._reducer.watch(_parameters(self))
        self._reducer.finish()
        self._is_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self._skips = True
        try:
            yield
        finally:
            self._skips = False

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        def synchronized() -> Any:
            assert closure is not None
            loss = closure()
            self.synchronize()
            return loss

        if not self._skips and (closure is None or self._reducer.is_under_way):
            if self._is_synchronized and not self._reducer.is_under_way:
                warnings.warn(
                    "step() reduces the gradients again after synchronize(); call it under "
                    "optimizer.skip_synchronize()",
                    stacklevel=2,
                )
            self.synchronize()
        try:
            return super().step(synchronized if closure and not self._skips else closure, **kwargs)
        finally:
            self._is_synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer.is_under_way:
            raise AssertionError(
                "zero_grad() was called between backward() and step(), while the gradients are "
                "being reduced; call step() or synchronize() first"
            )
        super().zero_grad(*args, **kwargs)


class _Adasumming(Optimizer):
    """Each rank takes its own step, and Adasum combines the changes that they made."""

    def _begin(self, names: dict[Tensor, str], settings: Settings) -> None:
        self._names, self._settings = names, settings

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> None:
        raise AssertionError("with op=Adasum, step() itself combines the ranks, and cannot skip")

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        starts = {p: p.detach().clone() for p in _parameters(self) if p.requires_grad}
        loss = super().step(closure, **kwargs)
        with torch.no_grad():
            changes = {parameter: parameter - start for parameter, start in starts.items()}
            waits = [
                self._settings.reduce(
                    [changes[p] for p in bucket],
                    [self._names.get(p, "a parameter") for p in bucket],
                )
                for bucket in into_buckets(starts)
            ]
            for wait in waits:
                wait()
            for parameter, start in starts.items():
                torch.add(start, changes[parameter], out=parameter)
        return loss


def DistributedOptimizer(
    optimizer: O,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> O:
    """An instance of the optimizer's own class, with which it shares its groups and state.

    Gradients are always reduced in fixed buckets, so `groups` and `num_groups` change nothing.
    """
    if isinstance(optimizer, _DistributedOptimizer | _Adasumming) or not isinstance(
        optimizer, Optimizer
    ):
        raise UsageError("DistributedOptimizer takes a torch optimizer that is not wrapped yet")
    if gradient_predivide_factor != 1 and (op is not Average or gradient_predivide_factor <= 0):
        raise UsageError("gradient_predivide_factor must be above 0, and needs op=Average")
    if backward_passes_per_step < 1:
        raise UsageError(
            f"backward_passes_per_step must be at least 1, not {backward_passes_per_step}"
        )
    front = _Adasumming if calls.choose_op(op, None) is Adasum else _DistributedOptimizer
    own = type(optimizer)
    wrapped: Any = object.__new__(type(own.__name__, (front, own), {"__module__": own.__module__}))
    # A scheduler that was made earlier has put a `step` of its own on the instance.
    vars(wrapped).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    _share_groups(optimizer, wrapped)
    settings = Settings(
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        sparse_as_dense,
        process_set,
    )
    wrapped._begin(_name(_parameters(optimizer), named_parameters), settings)
    return wrapped  # type: ignore[no-any-return]


def _share_groups(original: Optimizer, wrapped: Optimizer) -> None:
    """Loading a state makes new groups, and a scheduler of the original must reach those."""

    def share(loaded: Optimizer) -> None:
        original.param_groups, original.state = loaded.param_groups, loaded.state

    wrapped.register_load_state_dict_post_hook(share)
    wrapped.register_step_post_hook(lambda *_: setattr(original, "_opt_called", True))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _name(
    parameters: list[Tensor], named: Iterable[tuple[str, Tensor]] | None
) -> dict[Tensor, str]:
    if named is None:
        return {p: f"parameter {i} of shape {list(p.shape)}" for i, p in enumerate(parameters)}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters takes (name, parameter) pairs: model.named_parameters()")
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise UsageError(f"named_parameters has the name {repeated[0]!r} more than once")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := [parameter for parameter in parameters if parameter not in names]:
        raise UsageError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, such as one of "
            f"shape {list(unnamed[0].shape)}"
        )
    return names


# The wrapped class's own `step` runs the hooks. Loading a state would wrap these in them too.
for _front in (_DistributedOptimizer, _Adasumming):
    vars(_front.step)["hooked"] = True
