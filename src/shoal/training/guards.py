"""Mistakes in a script that would otherwise give a wrong result in silence."""

import random
from collections.abc import Callable, Iterable

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.errors import ShoalError


class Conduct(Struct, array_like=True):
    """How a replica came to a pass, which must not depend on its rank."""

    draws: tuple[float, ...]
    """The next of each generator, which shows how many the script took before the inner loop."""
    modes: dict[str, bytes]
    """The `training` flags of the modules that got gradients."""


class Guards:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._warned: set[str] = set()
        self._proven: set[int] = set()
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

    def compare(self, conducts: list[Conduct]) -> None:
        if len({conduct.draws for conduct in conducts}) > 1:
            self._warn(
                "the replicas drew different amounts of random numbers before the inner loop, so "
                "a draw that follows differs between them; put leader-only sampling last in a step"
            )
        seen: dict[str, bytes] = {}
        for conduct in conducts:
            for name, flags in conduct.modes.items():
                if seen.setdefault(name, flags) != flags:
                    raise ShoalError(
                        f"{name} is in eval mode on some replicas and in training mode on others; "
                        "call train() after leader-only evaluation, or use run.evaluate"
                    )

    def on_optimizer_step(self, optimizer: Optimizer, *, is_tracked: bool) -> None:
        if id(optimizer) in self._proven:
            return
        self._proven.add(id(optimizer))
        kind = type(optimizer).__name__
        if not is_tracked:
            self._warn(
                f"the {kind} that is stepping is not tracked, so newcomers and checkpoints lack "
                "its state; add it to run.track(...)"
            )
        if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            self._warn(
                f"the {kind} is stepping with no gradients; call step.backward(loss) in "
                "`for batch in step:`, and no zero_grad() between that loop and the step"
            )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._note(f"warning: {text}")


def next_draws(device: torch.device) -> tuple[float, ...]:
    """Call only where the generators are about to be reseeded."""
    on_gpu = (
        torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else 0
    )
    return torch.rand((), device="cpu").item(), np.random.random(), random.random(), float(on_gpu)
