"""What a replica holds of its job: the tracked objects, and where the script stands."""

from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.training.state.progress import Progress, Signature
from shoal.training.state.settings import Script
from shoal.training.state.tracked import TrackedState


class JobState:
    def __init__(self, state: TrackedState, platform: str, note: Callable[[str], None]) -> None:
        self.state = state
        self.platform = platform
        self.progress = Progress()
        self.script = Script(state)
        self.signature: Signature = {}
        """That of the live call."""
        self.check_entry: Callable[[Progress], None] = lambda _: None
        """Raises if the live call cannot begin where the job stands."""
        self._note = note

    def check_finite(self, step: int) -> None:
        if name := self.state.find_non_finite():
            raise ShoalError(
                f"training has diverged: {name} is not finite after step {step}. The checkpoints "
                "from before that are kept; clip the gradients, or lower the learning rate and "
                "resume with shoal.join(on_edit='apply')"
            )

    def end_exactness(self, reason: str) -> None:
        if self.progress.exact and reason:
            self._note(f"warning: this job's result is no longer bit-exact: {reason}")
        self.progress.exact = False
