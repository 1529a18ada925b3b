"""When a replica writes a checkpoint, how hard it tries, and how a job starts from one."""

import copy
import os
import time
from collections.abc import Callable

from shoal.common.checkpoint_format.layout import START_VARIABLE
from shoal.common.job import start_point
from shoal.common.units import format_duration
from shoal.distributed.group import Group
from shoal.errors import ShoalError
from shoal.training.checkpoint import retries
from shoal.training.checkpoint.preflight import check_output
from shoal.training.checkpoint.saver import Saver
from shoal.training.checkpoint.store import Checkpoint, CheckpointStore
from shoal.training.outputs import Outputs
from shoal.training.replica import resumption
from shoal.training.replica.job_state import JobState
from shoal.training.replica.link import Link
from shoal.training.state.progress import Progress
from shoal.training.state.settings import Edit

_LONGEST_WAIT = 3600.0
_LONGEST_PAUSE = 10.0


class CheckpointManager:
    def __init__(self, job: JobState, saver: Saver, outputs: Outputs, link: Link) -> None:
        self.saver = saver
        self.on_edit: resumption.OnEdit = "refuse"
        self.untried_edit: tuple[Edit, int] | None = None
        """One that was applied, and the step at which it was."""
        self._job, self._outputs, self._link, self._shards = job, outputs, link, job.shards
        # A replica's processes save and load together, so they would all say the same.
        self._note: Callable[[str], None] = link.note if job.shards.rank == 0 else lambda _: None
        self._origin = os.environ.get(START_VARIABLE, "")
        self._found: tuple[Group, Checkpoint | None] | None = None

    def starts_afresh(self) -> bool:
        return not self._origin and self.saver.store.is_empty()

    def find_start(self, group: Group) -> Progress:
        """Where a group with no state begins. The checkpoint is verified before anyone is told,
        since a script that has skipped a call cannot go back to it."""
        if self._found is None or self._found[0] is not group:
            self._found = group, self._load_start()
        checkpoint = self._found[1]
        return checkpoint.progress if checkpoint else Progress()

    def start_the_job(self) -> None:
        """For the leader of a group with no state, after `find_start`."""
        assert self._found is not None
        checkpoint, self._found = self._found[1], None
        if checkpoint:
            self._resume(checkpoint)
        self.check_output()
        if checkpoint and self._origin and self.saver.store.is_empty():
            self.saver.saved = None
            self.save_or_fail()  # The other job may prune it.
        self.saver.age = 0.0
        if self._shards.rank == 0:
            self._outputs.rewind_metrics(self._job.progress.step)

    def check_output(self) -> None:
        if self._shards.rank == 0:
            check_output(self.saver.store, self._job.state.expected_bytes() * self._shards.size)

    def save(self, name: str = "") -> bool:
        """Whether the state is now in a checkpoint."""
        self.saver.flush()
        self._job.check_finite(self._job.progress.step - 1)
        if checkpoint := self._unsaved(name):
            self.saver.save(checkpoint)
        return self.saver.saved is not None

    def save_or_fail(
        self, pause: Callable[[float], bool | None] = time.sleep, name: str = ""
    ) -> bool:
        """Before the last copy of the state goes. It leaves time to mend the output: as much as
        the unsaved work took. Returns False if `pause` says that the state is to stay after all."""
        patience = min(max(self.saver.age, retries.PATIENCE), _LONGEST_WAIT)
        deadline, pauses = time.monotonic() + patience, retries.pauses(_LONGEST_PAUSE)
        is_told = False
        while not self.save(name):
            if time.monotonic() >= deadline:
                raise ShoalError(
                    f"the weights of step {self._job.progress.step} are lost: "
                    f"{self.saver.trouble}. Mend that, and resume from the checkpoint before"
                )
            self._link.report_saving(self.saver.trouble, is_blocked=True)
            if self._any(bool(pause(next(pauses)))):
                self._link.report_saving(self.saver.trouble)
                return False
            if not is_told:
                is_told = True
                self._note(
                    f"holding the weights of step {self._job.progress.step} for up to "
                    f"{format_duration(patience)}, until they can be saved"
                )
        return True

    def count_as_saved(self) -> None:
        """The leader has said that the present state is in a checkpoint."""
        self.saver.saved = self._job.progress.step, self._job.progress.call

    def save_unless_another_has(self) -> None:
        progress = self._job.progress
        if self._any(not self.saver.store.holds((progress.step, progress.call), progress.timeline)):
            self.save()

    def save_if_due(self) -> bool:
        """False if the weights turn out not to be finite."""
        if self._shards.first("beginning a step", self.saver.is_due(self._job.progress.step), bool):
            return self.save_in_background()
        if self.saver.wants_room(self._job.progress.step):
            self.saver.reserve_room(self._job.state.snapshot().outline)
        return True

    def save_in_background(self) -> bool:
        if self._any(bool(self._job.state.find_non_finite())):  # It would push sound ones out.
            return False
        if checkpoint := self._unsaved():
            self.saver.save_in_background(checkpoint)
        return True

    def _any(self, is_so: bool) -> bool:
        """The processes of a replica save together or not at all."""
        return self._shards.any("deciding on a checkpoint", is_so)

    def _unsaved(self, name: str = "") -> Checkpoint | None:
        job = self._job
        if not (name or self._any(self.saver.saved != (job.progress.step, job.progress.call))):
            return None
        progress, snapshot = copy.deepcopy(job.progress), job.state.snapshot()
        return Checkpoint(
            progress, job.signature, job.platform, snapshot, name, job.frozen.unchanged()
        )

    def _load_start(self) -> Checkpoint | None:
        store, origin = self.saver.store, self._origin
        checkpoint = store.load_newest(self._note)
        if checkpoint and origin not in ("", checkpoint.progress.origin):
            raise ShoalError(
                f"cannot start from {origin}: {store.location} holds the checkpoints of another "
                "run; give a new --output-dir"
            )
        if checkpoint is None and origin:
            location, folder = start_point.locate(origin)
            if checkpoint := CheckpointStore(location, store.shards).load_newest(
                self._note, folder
            ):
                checkpoint.progress.timeline, checkpoint.progress.origin = 0, origin
        return checkpoint

    def _resume(self, checkpoint: Checkpoint) -> None:
        is_alike = checkpoint.platform == self._job.platform
        added = resumption.find_added(self._job.state, checkpoint)
        signature = resumption.without(added, self._job.signature, self._job.state)
        if difference := resumption.find_difference(signature, checkpoint, is_alike=is_alike):
            raise ShoalError(
                f"cannot resume from {self.saver.store.location}: {difference}. "
                "Use another output folder to start afresh"
            )
        self._job.check_entry(self._job.progress)
        edits = resumption.load(
            checkpoint, self._job.state, self._job.script, self.on_edit, self._note
        )
        self._job.progress.settings = checkpoint.progress.settings
        self.untried_edit = (edits[0], self._job.progress.step) if edits else None
        self.saver.saved = None if added else checkpoint.position
        for name in added:
            self._note(f"{name} is not in the checkpoint, and starts from the script's value")
        self._note(f"resuming from the checkpoint of step {checkpoint.progress.step}")
        if not is_alike:
            self._job.end_exactness(
                f"it was on {checkpoint.platform}, and is on {self._job.platform}"
            )
