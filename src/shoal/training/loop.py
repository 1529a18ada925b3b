"""One call of `run.steps`: what happens between its steps."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from shoal.common import linux
from shoal.common.control.messages import ProgressReport
from shoal.common.control.progress_page import Activity
from shoal.errors import UsageError
from shoal.training.checks.data_check import DataCheck, Reload
from shoal.training.checks.guards import Guards
from shoal.training.checks.untracked import Untracked
from shoal.training.data import batches
from shoal.training.data.loader import Loader, LoadRequest, Fetcher
from shoal.training.data.sources import GlobalBatch, Source
from shoal.training.draws import Draws
from shoal.training.gradients import GradientSum, Workspace
from shoal.training.plan import Plan
from shoal.training.replica.audit import Auditor
from shoal.training.replica.manager import RedoError, ReplicaManager
from shoal.training.state.buffers import Buffers
from shoal.training.state.marks import Probe, count_non_finite
from shoal.training.state.progress import DATA_DIGEST, OBJECTS_DIGEST, Progress, Signature
from shoal.training.step import Step


@dataclass(frozen=True)
class Shared:
    """What outlasts a loop."""

    manager: ReplicaManager
    auditor: Auditor
    untracked: Untracked
    seed: int
    device: torch.device
    data_check: DataCheck = field(default_factory=DataCheck)
    workspace: Workspace = field(default_factory=Workspace)


class Loop:
    def __init__(
        self, shared: Shared, plan: Plan, source: Source, fetcher: Fetcher, draws: Draws
    ) -> None:
        manager = self.manager = shared.manager
        self.auditor, self.data_check = shared.auditor, shared.data_check
        self.seed, self.device, self.draws = shared.seed, shared.device, draws
        self.state = manager.job.state
        self.buffers = Buffers(self.state, self.device)
        self.guards = Guards(manager.link.note)
        self.untracked = shared.untracked
        self.step: Step | None = None
        self.steps_taken = 0
        """By this process."""
        self.non_finite = 0
        """How many of the probe's values were so from the start."""
        self.pace = 0.0
        self.plan = plan
        self._workspace, self._source, self._fetcher = shared.workspace, source, fetcher
        self._loader = Loader(fetcher, plan.num_workers, self.device, manager.link.note)
        self.streams = source.steps_per_epoch is None
        self._probe = Probe()
        self._passes_per_step = 1
        self._is_warm = False

    @property
    def progress(self) -> Progress:
        return self.manager.job.progress

    def describe(self) -> Signature:
        """Equal weights do not prove equal data, so this loads one micro-batch to compare."""
        plan, first = self.plan, self._source.cut(0, 0)
        digest = self._loader.digest(
            LoadRequest.of(first, plan.batch_size, 0, (self.seed, "probe"))
        )
        shared = ("batch_size", "global_batch_size", "shuffle", "drop_last", "epochs", "max_steps")
        signature = {name: str(getattr(plan, name)) for name in shared}
        if first.samples is None:
            signature["the dataset's length"] = str(len(self._fetcher.dataset))
        return signature | {DATA_DIGEST if digest.is_plain else OBJECTS_DIGEST: digest.value}

    def get_ready(self) -> None:
        """What a newcomer can do before it joins, while the others train."""
        if self.streams:
            self._source.cut(self.progress.epoch, self.progress.offset)
        assignment = self.manager.link.assignment
        if assignment and assignment.rank is None and not self._is_warm:
            self._is_warm = True
            self._warm_up()

    def _warm_up(self) -> None:
        """A newcomer's first step is slow, and the whole job waits for it. Most of that is page
        faults, which it can take before it joins."""
        self.state.reserve_room()
        layout, slabs = self._workspace.prepare(self._trainable())
        slabs.take(1, layout)[0].memory.zero_()
        if slabs.device.type == "cpu":  # Freed at once, these leave the heap ready for gradients.
            small = [p for p in layout.parameters if p.nbytes < linux.LARGEST_KEPT_BLOCK]
            _ = [torch.zeros_like(parameter) for parameter in small * 4]

    def steps(self) -> Iterator[Step]:
        manager, progress = self.manager, self.progress
        manager.is_savable = lambda: self.step is None or self.step._is_untouched()
        self._workspace.reset()
        self.guards.watch(self.state.modules)
        self.state.note_finite()
        self.non_finite = count_non_finite(self.read_probe())
        self.state.helpers.begin_loop()
        self.untracked.begin_loop(is_first=progress.first_step == 0)
        self.data_check.is_due = progress.step == progress.first_step
        self._show_progress()
        while not self.plan.is_done(progress):
            manager.link.progress_page.show_activity(Activity.UNTIMED)
            between_steps(manager, self.auditor)
            is_finite = manager.rank != 0 or manager.checkpoints.save_if_due()
            with manager.link.progress_page.doing(Activity.LOADING_DATA):
                cut = self._source.cut(progress.epoch, progress.offset)
            step = self.step = Step(self, cut, is_finite=is_finite)
            self.steps_taken += 1
            self.save_if_suspect()
            manager.link.progress_page.show_activity(Activity.OUTSIDE_THE_INNER_LOOP)
            self.draws.begin_step(step.index)
            if manager.size > 1:
                self.draws.mark()
            yield step
            if self.step is not step:
                raise UsageError(
                    "this loop was ended by a later run.steps or run.track, and cannot go on; "
                    "loops follow each other, and do not nest. Use another output folder"
                )
            self._finish_step(step)
            if step._passes == 0:  # Changes of members ride on rounds, so each step has one.
                manager.barrier(f"skipping step {step.index}")

    def end(self) -> None:
        """Returns once the result is checked, and safe from the loss of every replica."""
        if self.step:
            self._finish_step(self.step)
            self.progress.stopped = True
        self.close()
        self.state.helpers.end_loop()
        self.manager.job.check_finite(self.progress.step - 1)
        topic = f"ending its loop before step {self.progress.step}"
        while True:
            try:
                self.auditor.audit(topic)
                break
            except RedoError:
                continue
        self.manager.barrier(topic, self.manager.checkpoints.save_or_fail)
        self.manager.is_savable = lambda: False

    def close(self) -> None:
        self.manager.link.progress_page.show_activity(Activity.UNTIMED)
        self._loader.close()
        self.draws.close()

    def save_if_suspect(self) -> None:
        assignment = self.manager.link.assignment
        if assignment and assignment.save_at == self.progress.step:
            self.save_mid_step()

    def save_mid_step(self) -> None:
        if self.manager.rank == 0 and self.step and self.step._is_untouched():
            with self.manager.link.progress_page.doing(Activity.UNTIMED):
                self.manager.checkpoints.save()

    # What a step asks of its loop.

    def begin_sum(self, cut: GlobalBatch) -> GradientSum:
        layout, slabs = self._workspace.prepare(self._trainable())
        return GradientSum(
            self.manager,
            self.guards,
            self.data_check,
            layout,
            slabs,
            self._micro_batches(cut),
            len(cut.numbers),
        )

    def order(self, step: int, cut: GlobalBatch, index: int, repeat: int) -> LoadRequest:
        return LoadRequest.of(
            cut, self.plan.batch_size, index, (self.seed, "load", step, index), repeat
        )

    def load(self, order: LoadRequest, index: int) -> Any:
        batch = self._loader.get(order, self._forecast(order.repeat, index))
        if index == 0 and self.data_check.is_due:
            self.data_check.original = batches.digest(batch).value
        return batches.to_device(batch, self.device)

    def reload(self, order: LoadRequest) -> Reload:
        return self.data_check.reload(self._loader, order)

    def read_probe(self) -> list[torch.Tensor]:
        buffers = [buffer for buffer in self.buffers.current() if buffer is not None]
        return self._probe.read([*self.state.parameters.values(), *buffers])

    def _forecast(self, repeat: int, index: int) -> Iterator[LoadRequest]:
        """What this replica will load after micro-batch `index`, if nothing changes."""
        assert self.step is not None
        progress, after = replace(self.progress), (repeat, index)
        cut: Cut | None = self.step._cut
        while cut and not self.plan.is_done(progress):
            share = self.manager.share(self._micro_batches(cut))
            for place in itertools.product(range(max(self._passes_per_step, repeat + 1)), share):
                if place > after:
                    yield self.order(progress.step, cut, place[1], place[0])
            if not share:
                return
            progress.finish_step(ends_epoch=cut.ends_epoch)
            cut, after = self._source.peek(progress.epoch, progress.offset), (0, -1)

    def _trainable(self) -> list[torch.Tensor]:
        return [p for p in self.state.parameters.values() if p.requires_grad]

    def _micro_batches(self, cut: GlobalBatch) -> int:
        return -(-len(cut.numbers) // self.plan.batch_size)

    def _finish_step(self, step: Step) -> None:
        step._require_outside("leaving the outer loop")
        self.state.check_parameters()
        if (suspect := step._find_divergence()) is not None:
            self.manager.job.check_finite(suspect)
        self.untracked.check()
        if self.steps_taken.bit_count() == 1:  # The script may have built more since.
            self.untracked.search(step.index)
        self.step, self._passes_per_step = None, step._passes
        self.progress.finish_step(ends_epoch=step.ends_epoch)
        self._show_progress(step)

    def _show_progress(self, step: Step | None = None) -> None:
        progress_page, progress = self.manager.link.progress_page, self.progress
        length = self.plan.length(self._source.steps_per_epoch)
        before, now = progress_page.read(), time.monotonic()
        progress_page.show_progress(
            ProgressReport(
                step=progress.step,
                total_steps=None if length is None else progress.first_step + length,
                loss=step._loss if step else None,
                samples=before.samples + (len(step._cut.numbers) if step else 0),
                clock=now,
                pace=self.pace,
                steps_done=before.steps_done + bool(step),
                seconds_in_steps=before.seconds_in_steps + (now - step._began_at if step else 0),
            )
        )


def between_steps(manager: ReplicaManager, auditor: Auditor) -> None:
    """Newcomers enter here, so whatever they must take part in is recorded in the progress."""
    while True:
        manager.follow_orders()
        progress = manager.job.progress
        if not progress.audit_due:
            return
        try:
            auditor.audit(f"before step {progress.step} of call {progress.call}")
        except RedoError:
            continue
