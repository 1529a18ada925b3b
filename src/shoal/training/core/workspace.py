"""What passes share: their forecasts, and memory, so that a step allocates nothing for its sum."""

import torch

from shoal.common import linux
from shoal.distributed.layout import BufferPool, Layout
from shoal.errors import UsageError
from shoal.training.core.forecast import Forecaster
from shoal.training.shards.sharding import Sharding
from shoal.training.state.shards import local
from shoal.training.state.tracked import TrackedState

_KEPT_LAYOUTS = 4


class Workspace:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self.forecaster = Forecaster()
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._pool = BufferPool(torch.device("cpu"))

    def prepare(self, state: TrackedState) -> tuple[Layout, BufferPool]:
        parameters = state.trainable()
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            device, *others = {parameter.device for parameter in parameters} or {self._pool.device}
            if any(parameter.is_meta for parameter in parameters):
                raise UsageError(
                    "a trainable parameter is on the meta device, and has no values; give the "
                    "model to run.shard, or build it on run.device"
                )
            if others:
                names = " and ".join(sorted(map(str, (device, *others))))
                raise UsageError(
                    f"the trainable parameters are on {names}; move them all to run.device"
                )
            if len(self._layouts) == _KEPT_LAYOUTS or self._pool.device != device:
                allowance = self._pool.allowance if self._pool.device == device else None
                self._layouts, self._pool = {}, BufferPool(device, allowance)
            own = [p if local(p) is p else local(p).detach() for p in parameters]
            units = self._sharding.unit_numbers(parameters)
            numbers = [n for n, p in enumerate(state.parameters.values()) if p.requires_grad]
            self._layouts[key] = Layout(own, device, units, numbers)
        return self._layouts[key], self._pool

    def warm_up(self, state: TrackedState) -> None:
        """Takes the page faults that would slow a first step."""
        layout, pool = self.prepare(state)
        pool.take(1, layout)[0].memory.zero_()
        if pool.device.type == "cpu":  # Freed at once, these leave the heap ready for gradients.
            small = [p for p in layout.parameters if p.nbytes < linux.LARGEST_KEPT_BLOCK]
            _ = [torch.zeros_like(parameter) for parameter in small * 4]

    def reset(self) -> None:
        """Between loops a script may convert its parameters, or move them."""
        self._layouts = {}
