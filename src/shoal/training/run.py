"""What `shoal.join` returns."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.saver import Interval
from shoal.data import seeding
from shoal.data.loader import Recipe
from shoal.data.sources import Source, check_dataset, open_source
from shoal.errors import ShoalError, UsageError
from shoal.job.output import open_filesystem
from shoal.training import evaluation
from shoal.training.audit import Auditor
from shoal.training.endings import Endings, is_breaking
from shoal.training.gradients import Workspace
from shoal.training.loop import Loop, Plan, between_steps, check_count
from shoal.training.member import Member
from shoal.training.outputs import Outputs
from shoal.training.step import Step

Collate = Callable[[list[Any]], Any]


class Run:
    """This replica's view of the job. `shoal.join` makes it."""

    device: torch.device

    def __init__(
        self,
        member: Member,
        outputs: Outputs,
        endings: Endings,
        device: torch.device,
        seed: int,
        forecast: tuple[int, int],
    ) -> None:
        self.device = device
        self._member, self._outputs, self._endings = member, outputs, endings
        self._custody = member.custody
        self._seed, self._forecast = seed, forecast
        self._auditor = Auditor(member)
        self._workspace = Workspace()
        self._calls = 0
        self._loop: Loop | None = None

    @property
    def rank(self) -> int:
        """It may change from step to step."""
        return self._member.rank if self._member.holds_state else self._forecast[0]

    @property
    def world_size(self) -> int:
        """The number of replicas. It may change from step to step."""
        return self._member.size if self._member.holds_state else self._forecast[1]

    @property
    def is_leader(self) -> bool:
        """True on one replica, and never on one that is catching up."""
        if self._member.departed or self.rank:
            return False
        if self._member.holds_state:
            return True
        return self._calls == 0 and self._custody.saver.archive.is_empty()

    @property
    def output_dir(self) -> Path:
        """A folder for the script's results. It exists."""
        return self._outputs.folder

    def track(self, **state: Any) -> None:
        """Name all that training changes: objects with `state_dict` and `load_state_dict`, or
        plain dicts. Newcomers receive them, and checkpoints hold them."""
        if self._loop:
            raise UsageError("run.track belongs before or between loops, not inside one")
        self._custody.state.add(state)
        if self._member.holds_state:
            self._custody.progress.newly_tracked += state

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int,
        global_batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> "_Steps":
        """The optimizer steps over `dataset`, until `epochs`, `max_steps` or a `break`.

        Each step takes `global_batch_size` samples, in micro-batches of `batch_size`.
        """
        plan = Plan(
            batch_size, global_batch_size, epochs, max_steps, shuffle, drop_last, num_workers
        )
        check_dataset(dataset)
        recipe = Recipe(dataset, collate_fn)
        return _Steps(lambda: self._train(plan, recipe), lambda: self._open(plan, recipe), plan)

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any]],
        *,
        batch_size: int,
        collate_fn: Collate | None = None,
    ) -> dict[str, float]:
        """The sample-weighted means of what `fn(batch)` returns, in eval mode without gradients.

        Every replica calls it, outside the inner loop, and all get the same figures.
        """
        check_count("batch_size", batch_size, 1)
        check_dataset(dataset)

        def measure() -> dict[str, float]:
            recipe = Recipe(dataset, collate_fn)
            member = self._member
            is_savable, member.is_savable = member.is_savable, lambda: False  # It is in eval mode.
            try:
                return evaluation.evaluate(member, recipe, fn, batch_size, self._seed, self.device)
            finally:
                member.is_savable = is_savable

        if self._loop and self._loop.step:  # Part of a step, which a newcomer never replays.
            self._loop.step._require_outside("run.evaluate")
            return measure()
        call = self._begin_call()
        if self._is_live(call, None):
            between_steps(self._member, self._auditor)
            self._finish_call(measure())
        result = self._custody.progress.history[call]
        if result is None:
            raise _other_script(call, "run.evaluate", "run.steps")
        return dict(result)

    def log(self, **metrics: Any) -> None:
        """Append a line to metrics.jsonl in the output folder. The leader's values count."""
        if self._member.holds_state or (self._calls == 0 and not self._member.departed):
            values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
            # What is logged before the first loop waits until it is known whether the job resumes.
            leads = self._member.holds_state and self.is_leader
            self._outputs.log(values | {"step": self._custody.progress.step}, leads=leads)

    # For FabricModel, which is built on this class.

    @property
    def _step_index(self) -> int:
        return self._custody.progress.step

    def _checkpoint_every(self, steps: int) -> None:
        self._custody.saver.interval = Interval(steps=steps)

    def _note(self, text: str) -> None:
        self._member.link.note(text)

    def _save(self, value: object, name: str) -> None:
        """Straight to the job's output, even at a URL, so that it outlives this replica."""
        filesystem, root = open_filesystem(self._outputs.location)
        filesystem.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
        with filesystem.open(f"{root}/{name}", "wb") as file:
            torch.save(value, file)

    def _open(self, plan: Plan, recipe: Recipe) -> Source:
        size = plan.global_batch_size
        return open_source(
            recipe.dataset, self._seed, size, shuffle=plan.shuffle, drop_last=plan.drop_last
        )

    def _train(self, plan: Plan, recipe: Recipe) -> Iterator[Step]:
        call, member = self._begin_call(), self._member
        if not self._custody.state.objects:
            raise UsageError("nothing is tracked; call run.track(model=..., optimizer=...) first")
        _refuse_ddp()
        source = self._open(plan, recipe)
        loop = Loop(
            member, self._auditor, self._workspace, self._seed, self.device, plan, source, recipe
        )
        member.micro_batches = plan.global_batch_size // plan.batch_size
        if self._is_live(call, loop):
            self._loop = self._endings.loop = loop
            try:
                yield from loop.steps()
            except GeneratorExit:
                if is_breaking(sys._getframe().f_back):
                    self._endings.run_or_exit(self._end_loop)
                raise
            finally:
                self._loop = None
                loop.close()
            self._end_loop()
        elif self._custody.progress.history[call] is not None:
            raise _other_script(call, "run.steps", "run.evaluate")
        else:
            self._endings.passed_over_a_loop = True
            seeding.reseed(self._seed, "after call", call)

    def _end_loop(self) -> None:
        if loop := self._endings.loop:
            loop.end()
            self._endings.loop, self._endings.passed_over_a_loop = None, not loop.has_stepped
            self._finish_call(None)
            seeding.reseed(self._seed, "after call", self._calls - 1)

    def _begin_call(self) -> int:
        if self._loop:
            raise UsageError(
                "run.steps is already running; loops follow each other, and do not nest"
            )
        if self._member.departed:
            self._member.depart()
        self._end_loop()  # One that was left by an exception, which the script caught.
        self._calls += 1
        return self._calls - 1

    def _is_live(self, call: int, loop: Loop | None) -> bool:
        custody = self._custody
        if call < custody.progress.call:
            return False
        custody.state.survey()
        with seeding.preserved():
            settings = {"the seed": str(self._seed), "threads": str(torch.get_num_threads())}
            settings["this call"] = "run.steps" if loop else "run.evaluate"
            custody.signature = settings | custody.state.describe()
            if loop is None:
                return self._member.enter(call, None, streams=False)
            custody.signature |= loop.describe()
            return self._member.enter(call, loop.get_ready, streams=loop.streams)

    def _finish_call(self, result: dict[str, float] | None) -> None:
        self._custody.progress.finish_call(result)
        self._custody.progress.audit_due = True


class _Steps:
    """The `for` statement owns the iterator, so a `break` ends the call there and then."""

    def __init__(
        self, start: Callable[[], Iterator[Step]], source: Callable[[], Source], plan: Plan
    ) -> None:
        self._start, self._source, self._plan = start, source, plan

    def __len__(self) -> int:
        """The steps of the whole call, whichever of them this replica is there for."""
        per_epoch = self._source().steps_per_epoch
        length = self._plan.length(per_epoch)
        if length is None or (per_epoch is None and self._plan.epochs is not None):
            raise TypeError("the number of steps is not known ahead; give max_steps")
        return length

    def __iter__(self) -> Iterator[Step]:
        return self._start()


def _other_script(call: int, here: str, there: str) -> ShoalError:
    return ShoalError(
        f"call {call} is {here} in this script, but was {there} in the job that it continues; "
        "the script must make the same calls each time that it runs"
    )


def _refuse_ddp() -> None:
    """A script may track the bare model, and train through a wrapper."""
    wrapper = torch.nn.parallel.DistributedDataParallel
    if torch.distributed.is_initialized() and any(type(o) is wrapper for o in gc.get_objects()):
        raise UsageError(
            "the model is wrapped in DistributedDataParallel; use the plain model, since Shoal "
            "adds the gradients up itself"
        )
