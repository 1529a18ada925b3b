"""What a replica holds of its job: the tracked objects, and where the script stands."""

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum, auto

from shoal.distributed.shard_group import ShardGroup
from shoal.errors import ShoalError
from shoal.training.state.frozen import FrozenWeights
from shoal.training.state.opening import Opening
from shoal.training.state.progress import Progress, Signature
from shoal.training.state.settings import Script
from shoal.training.state.tracked import TrackedState


class StepPhase(Enum):
    OUTSIDE_A_LOOP = auto()
    BETWEEN_STEPS = auto()
    OPEN = auto()
    """The script has a step, and has begun no pass over it."""
    COMPUTING = auto()
    COMMITTED = auto()
    """The script has a pass's gradient, and may be half way through applying it."""
    ABANDONED = auto()
    """The script has left a pass before its commit."""
    EVALUATING = auto()


class JobState:
    def __init__(
        self,
        state: TrackedState,
        platform: str,
        note: Callable[[str], None],
        shards: ShardGroup | None = None,
    ) -> None:
        self.state = state
        self.shards = shards or ShardGroup()
        """The processes that hold it together."""
        self.platform = platform
        self.progress = Progress()
        self.phase = StepPhase.OUTSIDE_A_LOOP
        self.opening: Opening | None = None
        """That of the current step, until its first pass commits."""
        self.frozen = FrozenWeights(state)
        self.script = Script(state)
        self.signature: Signature = {}
        """That of the live call."""
        self.check_entry: Callable[[Progress], None] = lambda _: None
        """Raises if the live call cannot begin where the job stands."""
        self._note = note

    def is_savable(self) -> bool:
        """Whether the state is, just now, one that a checkpoint may hold."""
        is_so = self.phase is StepPhase.BETWEEN_STEPS
        if self.opening and self.phase is not StepPhase.EVALUATING:
            is_so = self.opening.is_untouched(has_computed=self.phase is not StepPhase.OPEN)
        return not self.shards.any("saving in mid-step", not is_so)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        before, self.phase = self.phase, StepPhase.EVALUATING
        try:
            yield
        finally:
            self.phase = before

    def check_finite(self, step: int, found_before: str | None = None) -> None:
        """`found_before` names a parameter that was not finite even as that step began."""
        if name := self.state.find_non_finite():
            name, step = (found_before, step - 1) if found_before else (name, step)
            raise ShoalError(
                f"training has diverged: {name} is not finite after step {step}. Any checkpoints "
                "from before that are kept; clip the gradients, or lower the learning rate and "
                "resume with shoal.join(on_edit='apply')"
            )

    def end_exactness(self, reason: str) -> None:
        if self.progress.exact and reason:
            self._note(f"warning: this job's result is no longer bit-exact: {reason}")
        self.progress.exact = False
