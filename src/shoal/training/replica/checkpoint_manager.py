"""The job's state as one whole: handed to newcomers, saved, and resumed."""

import copy
import time
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from shoal.common.control.progress_page import Activity
from shoal.common.units import format_duration
from shoal.distributed.group import Group
from shoal.errors import ShoalError
from shoal.training.checkpoint import retries
from shoal.training.checkpoint.archive import Checkpoint
from shoal.training.checkpoint.preflight import check_output
from shoal.training.checkpoint.saver import Saver
from shoal.training.outputs import Outputs
from shoal.training.replica import resumption
from shoal.training.replica.link import Link
from shoal.training.replica.quorum import Ruling
from shoal.training.state.progress import Progress, Settings, Signature
from shoal.training.state.settings import Edit, Script
from shoal.training.state.snapshot import Outline, Snapshot
from shoal.training.state.tensors import raw_bytes
from shoal.training.state.tracked import TrackedState

_LONGEST_WAIT = 3600.0
_LONGEST_PAUSE = 10.0


class _Header(Struct):
    outline: Outline
    exact: bool
    settings: list[Settings]
    checkpoint_age: float


class Custody:
    def __init__(
        self,
        state: TrackedState,
        saver: Saver,
        outputs: Outputs,
        platform: str,
        link: Link,
        on_edit: resumption.OnEdit = "refuse",
    ) -> None:
        self.state = state
        self.saver = saver
        self.platform = platform
        self.progress = Progress()
        self.script = Script(state)
        self.signature: Signature = {}
        """That of the live call."""
        self.check_entry: Callable[[Progress], None] = lambda _: None
        """Raises if the live call cannot begin where the job stands."""
        self.is_overwritten = False
        """Some of the job's state has been received."""
        self.untried_edit: tuple[Edit, int] | None = None
        """One that was applied, and the step at which it was."""
        self._outputs, self._link, self._note = outputs, link, link.note
        self._on_edit = on_edit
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
                self._found_the_job()
            else:
                self.check_entry(self.progress)
        self.copy_from_leader(group, ruling.newcomers, None)
        group.barrier()
        if ruling.mixed_platforms:
            self._end_exactness(ruling.mixed_platforms if group.rank == 0 else "")

    def copy_from_leader(
        self, group: Group, ranks: list[int], names: Collection[str] | None
    ) -> None:
        """`names` None is everything, for replicas whose own values are of no account."""
        progress, beacon = self.progress, self._link.beacon
        if group.rank == 0 and ranks:
            with beacon.doing(Activity.COPYING_STATE):
                snapshot = self.state.snapshot(names)
            header = _Header(snapshot.outline, progress.exact, progress.settings, self.saver.age)
            with self._link.expecting_progress("the state transfer"):
                group.hand_out(ranks, header, self._blocks(snapshot))
        elif group.rank in ranks:
            header = group.take_header(_Header)
            progress.exact, progress.settings = header.exact, header.settings
            self.saver.age = header.checkpoint_age
            self.is_overwritten = True
            tensors = self.state.make_room(header.outline, in_place=names is None)
            with self._link.expecting_progress("the state transfer"):
                for tensor in tensors:
                    group.take_block(raw_bytes(tensor))
            with beacon.doing(Activity.COPYING_STATE):
                self.state.load(Snapshot(header.outline, tensors))

    def check_finite(self, step: int) -> None:
        if name := self.state.find_non_finite():
            raise ShoalError(
                f"training has diverged: {name} is not finite after step {step}. The checkpoints "
                "from before that are kept; lower the learning rate, or clip the gradients"
            )

    def save(self) -> bool:
        """Whether the state is now in a checkpoint."""
        self.saver.flush()
        self.check_finite(self.progress.step - 1)
        if checkpoint := self._unsaved():
            self.saver.save(checkpoint)
        return self.saver.saved is not None

    def save_or_fail(self, pause: Callable[[float], bool | None] = time.sleep) -> bool:
        """Before the last copy of the state goes. It leaves time to mend the output: as much as
        the unsaved work took. Returns False if `pause` says that the state is to stay after all."""
        patience = min(max(self.saver.age, retries.PATIENCE), _LONGEST_WAIT)
        deadline, pauses = time.monotonic() + patience, retries.pauses(_LONGEST_PAUSE)
        is_told = False
        while not self.save():
            if time.monotonic() >= deadline:
                raise ShoalError(
                    f"the weights of step {self.progress.step} are lost: {self.saver.trouble}. "
                    "Mend that, and resume from the checkpoint before"
                )
            self._link.report_saving(self.saver.trouble, is_blocked=True)
            if pause(next(pauses)):
                self._link.report_saving(self.saver.trouble)
                return False
            if not is_told:
                is_told = True
                self._note(
                    f"holding the weights of step {self.progress.step} for up to "
                    f"{format_duration(patience)}, until they can be saved"
                )
        return True

    def save_unless_another_has(self) -> None:
        if not self.saver.archive.holds((self.progress.step, self.progress.call)):
            self.save()

    def save_if_due(self) -> bool:
        """False if the weights turn out not to be finite."""
        if self.saver.is_due(self.progress.step):
            return self.save_in_background()
        if self.saver.wants_room(self.progress.step):
            self.saver.reserve_room(self.state.snapshot().outline)
        return True

    def save_in_background(self) -> bool:
        if self.state.find_non_finite():  # They would push the finite ones out.
            return False
        if checkpoint := self._unsaved():
            self.saver.save_in_background(checkpoint)
        return True

    def _blocks(self, snapshot: Snapshot) -> Iterator[memoryview]:
        for tensor in snapshot.tensors:
            with self._link.beacon.doing(Activity.COPYING_STATE):
                block = raw_bytes(tensor)
            yield block

    def _unsaved(self) -> Checkpoint | None:
        if self.saver.saved == (self.progress.step, self.progress.call):
            return None
        progress = copy.deepcopy(self.progress)
        return Checkpoint(progress, self.signature, self.platform, self.state.snapshot())

    def _found_the_job(self) -> None:
        assert self._found is not None
        checkpoint, self._found = self._found[1], None
        if checkpoint:
            self._resume(checkpoint)
        check_output(self.saver.archive, self.state.expected_bytes())
        self.saver.age = 0.0
        self._outputs.rewind_metrics(self.progress.step)

    def _resume(self, checkpoint: Checkpoint) -> None:
        is_alike = checkpoint.platform == self.platform
        if difference := resumption.find_difference(self.signature, checkpoint, is_alike=is_alike):
            raise ShoalError(
                f"cannot resume from {self.saver.archive.location}: {difference}. "
                "Use another output folder to start afresh"
            )
        self.check_entry(self.progress)
        edits = resumption.load(checkpoint, self.state, self.script, self._on_edit, self._note)
        self.progress.settings = checkpoint.progress.settings
        self.untried_edit = (edits[0], self.progress.step) if edits else None
        self.saver.saved = checkpoint.position
        self._note(f"resuming from the checkpoint of step {checkpoint.progress.step}")
        if not is_alike:
            self._end_exactness(f"it was on {checkpoint.platform}, and is on {self.platform}")

    def _end_exactness(self, reason: str) -> None:
        if self.progress.exact and reason:
            self._note(f"warning: this job's result is no longer bit-exact: {reason}")
        self.progress.exact = False
