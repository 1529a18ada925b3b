"""What `shoal.join` returns."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.common.job.output import open_filesystem
from shoal.training.checkpoint.saver import Interval
from shoal.training.core import evaluation
from shoal.training.core.calls import Calls
from shoal.training.core.loop_spec import LoopSpec, check_count
from shoal.training.data.loader import Fetcher
from shoal.training.data.sources import check_dataset
from shoal.training.exit_hooks import ExitHooks
from shoal.training.loops import Loops, Steps
from shoal.training.outputs import Outputs

Collate = Callable[[list[Any]], Any]


class Run:
    """This replica's view of the job. `shoal.join` makes it."""

    device: torch.device

    def __init__(
        self, calls: Calls, outputs: Outputs, exit_hooks: ExitHooks, forecast: tuple[int, int]
    ) -> None:
        self.device = calls.device
        self._calls, self._outputs, self._forecast = calls, outputs, forecast
        self._manager, self._job = calls.manager, calls.manager.job
        self._checkpoints = calls.manager.checkpoints
        self._loops = Loops(calls, exit_hooks)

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
        return self._calls.count == 0 and self._checkpoints.saver.store.is_empty()

    @property
    def output_dir(self) -> Path:
        """A folder for the script's results. It exists."""
        return self._outputs.folder

    def track(self, **state: Any) -> None:
        """Name all that training changes: objects with `state_dict` and `load_state_dict`, or
        plain dicts. Newcomers receive them, and checkpoints hold them."""
        self._loops.make_way("run.track belongs before or between loops, not inside one")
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
    ) -> Steps:
        """The optimizer steps over `dataset`, until `epochs`, `max_steps` or a `break`.

        Each step takes `global_batch_size` samples, in micro-batches of `batch_size`.
        """
        spec = LoopSpec(
            batch_size, global_batch_size, epochs, max_steps, shuffle, drop_last, num_workers
        )
        check_dataset(dataset)
        return Steps(self._loops, spec, lambda: Fetcher(dataset, collate_fn))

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
        calls, fetcher, driver = self._calls, Fetcher(dataset, collate_fn), self._loops.running
        if driver and driver.step:  # Part of a step, which a newcomer never replays.
            driver.require_outside("run.evaluate")
            return evaluation.evaluate(calls, fetcher, fn, batch_size, driver.draws)
        self._loops.make_way("run.evaluate is not allowed here")
        call = calls.begin({})
        if calls.enter("run.evaluate"):
            calls.reach_boundary()
            calls.finish(evaluation.evaluate(calls, fetcher, fn, batch_size, calls.new_draws()))
        calls.leave()
        return dict(self._job.progress.history[call] or {})

    def log(self, **metrics: Any) -> None:
        """Append a line to metrics.jsonl in the output folder. The leader's values count."""
        if self._manager.holds_state or (self._calls.count == 0 and not self._manager.departed):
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
