"""Mistakes in a script that would otherwise give a wrong result in silence."""

from collections.abc import Callable, Iterable

from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.errors import ShoalError

_MOST_IDLE_STEPS = 10


class PassConditions(Struct, array_like=True):
    """How a replica came to a pass, which must not depend on its rank."""

    draws: dict[str, int]
    """The state of each generator that the script has drawn from before the inner loop."""
    modes: dict[str, bytes]
    """The `training` flags of the modules that got gradients."""
    order: str
    """A digest of the sampler's order."""


class Guards:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.linear_hooks: set[Callable[..., object]] = set()
        self._idle_steps: dict[int, int] = {}
        self._parts: dict[str, tuple[list[nn.Module], set[int]]] = {}

    def watch(self, modules: dict[str, nn.Module]) -> None:
        self._parts = {
            name: (list(module.modules()), set(map(id, module.parameters())))
            for name, module in modules.items()
        }

    def modes(self, with_gradients: Iterable[Tensor]) -> dict[str, bytes]:
        used = set(map(id, with_gradients))
        return {
            name: bytes(part.training for part in parts)
            for name, (parts, parameters) in self._parts.items()
            if not used.isdisjoint(parameters)
        }

    def compare(self, all_conditions: list[PassConditions]) -> None:
        if len({conditions.order for conditions in all_conditions}) > 1:
            raise ShoalError(
                "the samplers differ between replicas; a sampler describes the whole job, so it "
                "may depend only on the epoch and on random generators, not on the rank or a set"
            )
        drawn: dict[str, int] = {}
        for conditions in all_conditions:  # One that has drawn nothing has used no wrong value.
            for name, state in conditions.draws.items():
                if drawn.setdefault(name, state) != state:
                    raise ShoalError(
                        f"the replicas drew different amounts from the generator of {name} before "
                        "the inner loop, and so different values; put leader-only sampling last "
                        "in a step"
                    )
        seen: dict[str, bytes] = {}
        for conditions in all_conditions:
            for name, flags in conditions.modes.items():
                if seen.setdefault(name, flags) != flags:
                    raise ShoalError(
                        f"{name} is in eval mode on some replicas and in training mode on others; "
                        "call train() after leader-only evaluation, or use run.evaluate"
                    )

    def on_optimizer_step(self, optimizer: Optimizer, *, may_be_idle: bool) -> None:
        """`may_be_idle`: the pass gave no gradient, as when all its micro-batches were skipped."""
        if (idle := self._idle_steps.get(id(optimizer), 0) + 1) > _MOST_IDLE_STEPS:
            return
        is_idle = all(p.grad is None for group in optimizer.param_groups for p in group["params"])
        is_settled = not (is_idle and may_be_idle) or idle == _MOST_IDLE_STEPS
        self._idle_steps[id(optimizer)] = _MOST_IDLE_STEPS if is_settled else idle
        if is_idle and is_settled:
            self._note(
                f"warning: the {type(optimizer).__name__} is stepping with no gradients; call "
                "step.backward(loss) in `for batch in step:`, and no zero_grad() between that loop "
                "and the step"
            )
