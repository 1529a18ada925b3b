"""The job's state as one whole: handed to newcomers, saved, and resumed."""

import copy
from collections.abc import Callable, Collection

from shoal.checkpoint.archive import Checkpoint
from shoal.checkpoint.saver import Saver
from shoal.errors import ShoalError
from shoal.exchange.group import Group
from shoal.state.progress import DATA_DIGEST, LIMITS, Progress, Signature, first_difference
from shoal.state.snapshot import Outline, Snapshot
from shoal.state.tensors import raw_bytes
from shoal.state.tracked import TrackedState
from shoal.training.meeting import Ruling
from shoal.training.outputs import Outputs


class Custody:
    def __init__(
        self,
        state: TrackedState,
        saver: Saver,
        outputs: Outputs,
        platform: str,
        note: Callable[[str], None],
    ) -> None:
        self.state = state
        self.saver = saver
        self.platform = platform
        self.progress = Progress()
        self.signature: Signature = {}
        """That of the live call."""
        self._outputs = outputs
        self._note = note
        self._found: tuple[Group, Checkpoint | None] | None = None

    def find_start(self, group: Group) -> Progress:
        """Where a group with no state begins. The checkpoint is verified before anyone is told,
        since a script that has skipped a call cannot go back to it."""
        if self._found is None or self._found[0] is not group:
            self._found = group, self.saver.archive.load_newest(self._note)
        checkpoint = self._found[1]
        return checkpoint.progress if checkpoint else Progress()

    def hand_over(self, group: Group, ruling: Ruling, *, holds_state: bool) -> None:
        """Collective. A newcomer that this breaks off on still counts as having no state."""
        assert ruling.progress is not None
        if not holds_state:
            self.progress = ruling.progress
            if group.rank == 0:
                self._resume()
        self.copy_from_leader(group, ruling.newcomers, None)
        group.barrier()
        if ruling.mixed_platforms:
            self._end_exactness(ruling.mixed_platforms if group.rank == 0 else "")

    def copy_from_leader(
        self, group: Group, ranks: list[int], names: Collection[str] | None
    ) -> None:
        """`names` None is everything, for replicas whose own values are of no account."""
        if group.rank == 0 and ranks:
            snapshot = self.state.snapshot(names)
            header = snapshot.outline, self.progress.exact
            group.hand_out(ranks, header, map(raw_bytes, snapshot.tensors))
        elif group.rank in ranks:
            outline, self.progress.exact = group.take_header(tuple[Outline, bool])
            tensors = self.state.make_room(outline, in_place=names is None)
            for tensor in tensors:
                group.take_block(raw_bytes(tensor))
            self.state.load(Snapshot(outline, tensors))

    def save(self) -> None:
        self.saver.flush()
        if checkpoint := self._unsaved():
            self.saver.save(checkpoint)

    def save_unless_another_has(self) -> None:
        if not self.saver.archive.holds((self.progress.step, self.progress.call)):
            self.save()

    def save_if_due(self) -> None:
        if self.saver.is_due(self.progress.step):
            self.save_in_background()
        elif self.saver.wants_room(self.progress.step):
            self.saver.reserve_room(self.state.snapshot().outline)

    def save_in_background(self) -> None:
        if checkpoint := self._unsaved():
            self.saver.save_in_background(checkpoint)

    def _unsaved(self) -> Checkpoint | None:
        if self.saver.saved == (self.progress.step, self.progress.call):
            return None
        progress = copy.deepcopy(self.progress)
        return Checkpoint(progress, self.signature, self.platform, self.state.snapshot())

    def _resume(self) -> None:
        assert self._found is not None
        checkpoint, self._found = self._found[1], None
        if checkpoint:
            alike = checkpoint.platform == self.platform
            ignoring = LIMITS if alike else (*LIMITS, DATA_DIGEST)
            where = "in this script", "in the checkpoint"
            if difference := first_difference(
                self.signature, checkpoint.signature, where, ignoring
            ):
                raise ShoalError(
                    f"cannot resume from {self.saver.archive.location}: {difference}. "
                    "Use another output folder to start afresh"
                )
            self.state.load(checkpoint.snapshot)
            self.saver.saved = checkpoint.position
            self._note(f"resuming from the checkpoint of step {checkpoint.progress.step}")
            if not alike:
                self._end_exactness(f"it was on {checkpoint.platform}, and is on {self.platform}")
        self._outputs.rewind_metrics(self.progress.step)

    def _end_exactness(self, reason: str) -> None:
        if self.progress.exact and reason:
            self._note(f"warning: this job's result is no longer bit-exact: {reason}")
        self.progress.exact = False
