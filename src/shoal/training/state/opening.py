"""The state as a step found it."""

from torch import Tensor

from shoal.training.state.buffers import Buffers
from shoal.training.state.marks import Probe, count_non_finite, same_bits
from shoal.training.state.tracked import TrackedState


class Opening:
    """Cheap marks of it, which show whether the script has changed it since."""

    def __init__(self, state: TrackedState, buffers: Buffers, probe: Probe) -> None:
        self._state, self._buffers, self._probe = state, buffers, probe
        self._marks, self._values = self._read_marks(), self._read_values()

    def count_non_finite(self) -> int:
        """Among a sample of the values. It waits for a GPU."""
        return count_non_finite(self._values)

    def is_untouched(self, *, has_computed: bool) -> bool:
        if has_computed:
            self._buffers.restore()  # A forward pass may have been half done.
        return self._marks == self._read_marks() and same_bits(self._values, self._read_values())

    def _read_marks(self) -> object:
        state = self._state
        trainable = [parameter.requires_grad for parameter in state.parameters.values()]
        modes = [part.training for part in state.parts]
        framework = state.framework and state.framework.fingerprint()
        others = state.helpers.fingerprint(), state.attributes.remember(), framework
        return state.fingerprint(), others, trainable, modes

    def _read_values(self) -> list[Tensor]:
        buffers = [buffer for buffer in self._buffers.current() if buffer is not None]
        return self._probe.read([*self._state.parameters.values(), *buffers])
