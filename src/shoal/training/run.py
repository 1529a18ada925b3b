"""What `shoal.join` returns."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.common.job.output import open_filesystem
from shoal.errors import ShoalError, UsageError
from shoal.training import early_exit, evaluation
from shoal.training.checkpoint.saver import Interval
from shoal.training.checks.untracked import Untracked
from shoal.training.data import seeding
from shoal.training.data.loader import Fetcher
from shoal.training.data.sources import Source, check_dataset, open_source
from shoal.training.draws import Draws
from shoal.training.exit_hooks import ExitHooks
from shoal.training.loop import Loop, Shared, between_steps
from shoal.training.outputs import Outputs
from shoal.training.plan import Plan, check_count
from shoal.training.replica.audit import Auditor
from shoal.training.replica.manager import ReplicaManager
from shoal.training.state import reach
from shoal.training.state.progress import Settings
from shoal.training.step import Step

Collate = Callable[[list[Any]], Any]


class Run:
    """This replica's view of the job. `shoal.join` makes it."""

    device: torch.device

    def __init__(
        self,
        manager: ReplicaManager,
        outputs: Outputs,
        exit_hooks: ExitHooks,
        device: torch.device,
        seed: int,
        forecast: tuple[int, int],
    ) -> None:
        self.device = device
        self._manager, self._outputs, self._exit_hooks = manager, outputs, exit_hooks
        self._job, self._checkpoints = manager.job, manager.checkpoints
        self._seed, self._forecast = seed, forecast
        self._shared = Shared(manager, Auditor(manager), Untracked(self._job.state), seed, device)
        self._calls = 0
        self._loop: Loop | None = None
        self._iterator: Callable[[], Iterator[Step] | None] = lambda: None
        """A weak reference to that loop's, which the script closes by dropping it."""
        exit_hooks.close_loop = self._close_loop

    @property
    def rank(self) -> int:
        """It may change from step to step."""
        return self._manager.rank if self._manager.holds_state else self._forecast[0]

    @property
    def world_size(self) -> int:
        """The number of replicas. It may change from step to step."""
        return self._manager.size if self._manager.holds_state else self._forecast[1]

    @property
    def is_leader(self) -> bool:
        """True on one replica, and never on one that is catching up."""
        if self._manager.departed or self.rank:
            return False
        if self._manager.holds_state:
            return True
        return self._calls == 0 and self._checkpoints.saver.archive.is_empty()

    @property
    def output_dir(self) -> Path:
        """A folder for the script's results. It exists."""
        return self._outputs.folder

    def track(self, **state: Any) -> None:
        """Name all that training changes: objects with `state_dict` and `load_state_dict`, or
        plain dicts. Newcomers receive them, and checkpoints hold them."""
        self._close_held_loop()
        if self._loop:
            raise UsageError("run.track belongs before or between loops, not inside one")
        self._end_loop()
        self._job.state.add(state)
        if self._manager.holds_state:
            self._job.progress.newly_tracked += state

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

        def start() -> Iterator[Step]:
            iterator: Iterator[Step] = self._train(
                plan, Fetcher(dataset, collate_fn), lambda: own()
            )
            own = weakref.ref(iterator)
            return iterator

        return _Steps(start, lambda: self._open(plan, dataset), plan)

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

        def measure(draws: Draws) -> dict[str, float]:
            fetcher = Fetcher(dataset, collate_fn)
            manager = self._manager
            # The model is in eval mode meanwhile.
            is_savable, manager.is_savable = manager.is_savable, lambda: False
            try:
                return evaluation.evaluate(
                    manager, fetcher, fn, batch_size, self._seed, self.device, draws
                )
            finally:
                manager.is_savable = is_savable

        if self._loop and self._loop.step:  # Part of a step, which a newcomer never replays.
            self._loop.step._require_outside("run.evaluate")
            return measure(self._loop.draws)
        call = self._begin_call({})
        if self._is_live(call, None):
            between_steps(self._manager, self._shared.auditor)
            self._finish_call(measure(self._new_draws()))
        self._leave_call()
        result = self._job.progress.history[call]
        if result is None:
            raise _other_script(call, "run.evaluate", "run.steps")
        return dict(result)

    def log(self, **metrics: Any) -> None:
        """Append a line to metrics.jsonl in the output folder. The leader's values count."""
        if self._manager.holds_state or (self._calls == 0 and not self._manager.departed):
            values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
            # What is logged before the first loop waits until it is known whether the job resumes.
            leads = self._manager.holds_state and self.is_leader
            self._outputs.log(values | {"step": self._job.progress.step}, leads=leads)

    # For FabricModel, which is built on this class.

    @property
    def _step_index(self) -> int:
        return self._job.progress.step

    def _checkpoint_every(self, steps: int) -> None:
        self._checkpoints.saver.interval = Interval(steps=steps)

    def _note(self, text: str) -> None:
        self._manager.link.note(text)

    def _save(self, value: object, name: str) -> None:
        """Straight to the job's output, even at a URL, so that it outlives this replica."""
        filesystem, root = open_filesystem(self._outputs.location)
        filesystem.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
        with filesystem.open(f"{root}/{name}", "wb") as file:
            torch.save(value, file)

    def _open(self, plan: Plan, dataset: Any) -> Source:
        size = plan.global_batch_size
        return open_source(
            dataset, self._seed, size, shuffle=plan.shuffle, drop_last=plan.drop_last
        )

    def _new_draws(self) -> Draws:
        return Draws(self._seed, self._job.state, reach.script_variables())

    def _train(
        self, plan: Plan, fetcher: Fetcher, iterator: Callable[[], Iterator[Step] | None]
    ) -> Iterator[Step]:
        if not self._job.state.objects:
            raise UsageError("nothing is tracked; call run.track(model=..., optimizer=...) first")
        call, exit_hooks = self._begin_call(plan.limits), self._exit_hooks
        _refuse_ddp()
        source = self._open(plan, fetcher.dataset)
        loop = Loop(self._shared, plan, source, fetcher, self._new_draws())
        self._manager.micro_batches = plan.global_batch_size // plan.batch_size
        # Looked for now, since that takes a while, and later the whole job would be waiting.
        may_enter = not self._manager.holds_state and call >= self._job.progress.call
        counter = early_exit.find_counter(iterator()) if may_enter else None
        self._job.check_entry = functools.partial(plan.check_entry, counter=counter)
        if self._is_live(call, loop):
            self._loop = exit_hooks.loop = loop
            self._iterator, exit_hooks.exit_status, exit_hooks.is_broken_off = iterator, None, False
            callers = early_exit.Callers(sys._getframe().f_back)
            try:
                yield from loop.steps()
            except GeneratorExit:
                if self._loop is loop:
                    exit_hooks.on_dropped(callers, sys._getframe().f_back)
                raise
            except BaseException:
                exit_hooks.is_broken_off = True
                raise
            finally:
                if self._loop is loop:
                    self._loop = None
                    loop.close()
            self._end_loop()
        elif self._job.progress.history[call] is not None:
            raise _other_script(call, "run.steps", "run.evaluate")
        else:
            self._exit_hooks.passed_over_a_loop = True
            self._leave_call()
            seeding.reseed(self._seed, "after call", call)

    def _close_held_loop(self) -> None:
        iterator = self._iterator() if self._loop else None
        if iterator and early_exit.is_held(iterator, reach.callers_variables()):
            self._close_loop()

    def _close_loop(self) -> None:
        self._end_loop()
        self._loop = None

    def _end_loop(self) -> None:
        if loop := self._exit_hooks.loop:
            loop.end()
            self._exit_hooks.loop, self._exit_hooks.passed_over_a_loop = None, not loop.steps_taken
            self._finish_call(None)
            self._leave_call()
            seeding.reseed(self._seed, "after call", self._calls - 1)

    def _begin_call(self, limits: Settings) -> int:
        self._close_held_loop()
        if self._loop:
            raise UsageError(
                "run.steps is already running; loops follow each other, and do not nest"
            )
        if self._manager.departed:
            self._manager.depart()
        self._end_loop()  # One that an exception has left, or whose function has returned.
        self._job.state.survey(reach.script_variables())
        self._job.script.begin_call(limits)
        self._job.check_entry = lambda _: None
        self._calls += 1
        return self._calls - 1

    def _is_live(self, call: int, loop: Loop | None) -> bool:
        job = self._job
        if call < job.progress.call:
            return False
        with seeding.preserved():
            settings = {"the seed": str(self._seed), "threads": str(torch.get_num_threads())}
            settings["this call"] = "run.steps" if loop else "run.evaluate"
            job.signature = settings | job.state.describe()
            if loop:
                job.signature |= loop.describe()
            get_ready = loop.get_ready if loop else None
            is_live = self._manager.enter(call, get_ready, streams=bool(loop and loop.streams))
        if is_live:
            job.script.record(job.progress.settings)
        return is_live

    def _leave_call(self) -> None:
        """Whether it was live or skipped."""
        self._job.script.end_call()
        self._job.state.release()

    def _finish_call(self, result: dict[str, float] | None) -> None:
        self._job.progress.finish_call(result)
        self._job.progress.audit_due = True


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
