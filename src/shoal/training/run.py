"""What `shoal.join` returns."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.common.checkpoint_format.layout import check_name
from shoal.common.job.output import open_filesystem
from shoal.errors import UsageError
from shoal.training import clipping
from shoal.training.checkpoint.saver import Interval
from shoal.training.core import evaluation
from shoal.training.core.broadcast import broadcast
from shoal.training.core.calls import Calls
from shoal.training.core.draws import Draws
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec, count_micro_batches
from shoal.training.data.inputs import Collate, Data
from shoal.training.data.streams import Streams
from shoal.training.exit_hooks import ExitHooks
from shoal.training.loops import Loops, Steps
from shoal.training.outputs import Outputs
from shoal.training.state.encoded import Encoded
from shoal.training.state.progress import Progress, Result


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
        """True in one process, and never in one that is catching up."""
        if self._manager.departed or self.rank or self._manager.shards.rank:
            return False
        if self._manager.holds_state:
            return True
        return self._calls.count == 0 and self._checkpoints.starts_afresh()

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

    def shard(self, module: nn.Module | list[nn.Module], **options: Any) -> None:
        """Split its parameters among the `--shards` processes of this replica, with the options of
        PyTorch's `fully_shard`. Call it on each block, and then on the whole model."""
        self._loops.make_way("run.shard belongs before or between loops, not inside one")
        self._calls.sharding.shard(module, self._calls.seed, options)

    def full_state_dict(self, module: nn.Module) -> dict[str, Any] | None:
        """Every process calls it. The leader gets whole tensors on its CPU, and the others None."""
        self._within_a_step("run.full_state_dict")
        if not self._manager.shards.first("in run.full_state_dict", self.is_leader, bool):
            return None
        state = self._calls.sharding.whole_state(getattr(module, "_orig_mod", module).state_dict())
        return state if self.is_leader else None

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        micro_batches: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Steps:
        """The optimizer steps over `dataset`, until `epochs`, `max_steps` or a `break`.

        Each step takes `global_batch_size` samples, in micro-batches of `batch_size`. Of a
        DataLoader it takes `micro_batches` batches instead, and the loader's own settings count.
        """
        data = Data.of(dataset, batch_size, collate_fn, num_workers)
        count = count_micro_batches(data, global_batch_size, micro_batches)
        return Steps(self._loops, LoopSpec(data, count, epochs, max_steps, shuffle, drop_last))

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any]],
        *,
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
    ) -> dict[str, float]:
        """The sample-weighted means of what `fn(batch)` returns, in eval mode without gradients.

        Every replica calls it, outside the inner loop, and all get the same figures.
        """
        calls, data = self._calls, _data_to_evaluate(dataset, batch_size, collate_fn)
        if driver := self._within_a_step("run.evaluate"):
            return evaluation.evaluate(calls, data, fn, driver.draws)
        call = self._call("run.evaluate", lambda draws: evaluation.evaluate(calls, data, fn, draws))
        return self._job.progress.figures_of(call)

    def predict(
        self,
        dataset: Any,
        fn: Callable[[Any], Any],
        *,
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
    ) -> Any:
        """As `evaluate`, but returns all that `fn(batch)` gives, joined in the dataset's order."""
        calls, data = self._calls, _data_to_evaluate(dataset, batch_size, collate_fn)
        if driver := self._within_a_step("run.predict"):
            return evaluation.predict(calls, data, fn, driver.draws)

        def predict(draws: Draws) -> Result:
            return Result("run.predict", Encoded.of(evaluation.predict(calls, data, fn, draws), ""))

        call = self._call("run.predict", predict)
        return self._job.progress.results[call].value.decode()

    def broadcast(self, value: Any) -> Any:
        """Every replica calls it, and gets the leader's value, which is plain data."""
        manager, was_leader = self._manager, self.is_leader
        if self._within_a_step("run.broadcast"):
            return broadcast(manager, value, was_leader=was_leader).decode(self.device)

        def share(_: Draws) -> Result:
            return Result("run.broadcast", broadcast(manager, value, was_leader=was_leader))

        # The leader must not leave between making the value and sharing it.
        call = self._call("run.broadcast", share, may_regroup=False)
        return self._job.progress.results[call].value.decode(self.device)

    def checkpoint(self, name: str) -> None:
        """Keep the state as of this step's end under `name`, until that name is used again.

        Every replica calls it, after the optimizer's step.
        """
        check_name(name)
        if driver := self._within_a_step("run.checkpoint"):
            driver.open_step.checkpoint_names.append(name)
            return

        def keep(_: Draws) -> Result:
            self._calls.keep_checkpoints([name])
            return Result("run.checkpoint", Encoded.of(name, ""))

        self._call("run.checkpoint", keep)

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
        """As PyTorch's, with bits that do not depend on how a tensor is sharded."""
        self._within_a_step("run.clip_grad_norm_")
        self._job.state.reshard()
        return clipping.clip_grad_norm_(parameters, max_norm, self._calls.sharding.join_rows)

    def log(self, **metrics: Any) -> None:
        """Append a line to metrics.jsonl in the output folder. The leader's values count."""
        self._log(metrics)

    def _log(self, metrics: Mapping[str, Any], known_by: str = "") -> None:
        if self._manager.holds_state or (self._calls.count == 0 and not self._manager.departed):
            values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
            # What is logged before the first loop waits until it is known whether the job resumes.
            leads = self._manager.holds_state and self.is_leader
            values["step"] = self._job.progress.step
            self._outputs.log(values, leads=leads, known_by=known_by)

    # For FabricModel, which is built on this class.

    @property
    def _progress(self) -> Progress:
        return self._job.progress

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

    def _within_a_step(self, what: str) -> Driver | None:
        """A call there is part of the step, which a newcomer never replays."""
        driver = self._loops.running
        if driver is None or driver.step is None:
            return None
        driver.require_outside(what)
        return driver

    def _call(
        self,
        name: str,
        work: Callable[[Draws], dict[str, float] | Result],
        *,
        may_regroup: bool = True,
    ) -> int:
        """Does the work unless the job has, and returns the number of its recorded result."""
        self._loops.make_way(f"{name} is not allowed here")
        calls, call = self._calls, self._calls.begin({})
        if calls.enter(name):
            if may_regroup:
                calls.reach_boundary()
            calls.finish(work(calls.new_draws()))
        calls.leave()
        return call


def _data_to_evaluate(dataset: Any, batch_size: int | None, collate: Collate | None) -> Data:
    if isinstance(dataset, Streams):
        raise UsageError("shoal.Streams is for run.steps; give a dataset or a DataLoader here")
    return Data.of(dataset, batch_size, collate)
