"""Validation, `test` and `predict` over all replicas.

They share out the batches' steps. Lightning's own loop then runs on every replica over the
gathered records. Where that could differ from a run in order, each computes all the batches.
"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from shoal.common.control.progress_page import Activity
from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.dependence import find_contested, find_dependence
from shoal.training.adapters.lightning.batches import Batches, Record
from shoal.training.adapters.lightning.library import (
    EvaluationLoop,
    PredictionLoop,
    StepFetcher,
    call,
    pl,
)
from shoal.training.adapters.virtual_devices import data_of
from shoal.training.core import evaluation
from shoal.training.core.draws import Draws
from shoal.training.data import seeding
from shoal.training.patching import replaced
from shoal.training.state.encoded import Encoded
from shoal.training.state.marks import mark

_STAGES = {"validate": "validation", "test": "test", "predict": "predict"}
"""As the hooks name them."""
_WRITERS_HOOKS = ("on_predict_batch_end", "on_predict_epoch_end")


def adapt(trainer: Any) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop.__class__ = _Evaluation
    trainer.predict_loop.__class__ = _Prediction
    # A change to a tensor that was made in inference mode cannot be seen.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def replay_or(adapter: Adapter, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], _Gathered):
        return args[0].replay()
    with adapter.sharded.computing() if adapter.sharded else contextlib.nullcontext():
        return step(*args, **kwargs)


class _SharedOut:
    trainer: Any
    max_batches: list[float]
    _combined_loader: Any
    _draws: Draws
    _told: str | None = None

    def run(self) -> Any:
        trainer, adapter = self.trainer, self.trainer.strategy._adapter
        run_by_lightning = super().run  # type: ignore[misc]
        if trainer.sanity_checking:  # Before a newcomer has joined, so by itself.
            with adapter.alone():
                return run_by_lightning()

        def run(draws: Draws) -> Any:
            self._draws, page = draws, adapter.calls.manager.link.progress_page
            with (
                seeding.preserved(),
                draws.keyed("evaluate"),
                page.doing(Activity.UNTIMED),
                _writing_on_the_leader(adapter, trainer.callbacks),
            ):
                return run_by_lightning()

        if adapter.driver:
            return run(adapter.driver.draws)
        adapter.calls.manager.job.state.attributes.adapted.add(trainer.lightning_module)
        adapter.track(model=trainer.lightning_module)
        return adapter.call(f"trainer.{trainer.state.fn.value}", run)

    def on_run_start(self) -> None:
        super().on_run_start()  # type: ignore[misc]
        trainer = self.trainer
        if trainer.sanity_checking:
            return
        batches, stage = Batches(trainer), _STAGES[trainer.state.stage.value]
        if not (obstacle := self._find_obstacle(batches, stage)):
            loaders = range(len(self.max_batches))
            records = [self._gather(batches, stage, loader) for loader in loaders]
            trainer.strategy._adapter.notice_the_leader()
            every = [record.decode() for own in records for record in own]
            buffer = next((record["buffer"] for record in every if record["buffer"]), None)
            changes = [record["changes"] for record in every]
            name = buffer or find_contested(changes)
            obstacle = (
                f"each batch sets {name} anew"
                if name
                else find_dependence(batches.effects, changes)
            )
            if not obstacle:
                self._data_fetcher = _Gathered(batches, records, trainer.strategy.root_device)
                return
        adapter = trainer.strategy._adapter
        if adapter.leads and adapter.run.world_size > 1 and obstacle != self._told:
            self._told = obstacle
            adapter.run._note(f"every replica computes all {stage} batches, since {obstacle}")

    def _find_obstacle(self, batches: Batches, stage: str) -> str | None:
        loaders = [loader.whole for loader in self._combined_loader.flattened]
        if self._combined_loader._mode != "sequential" or isinstance(
            self._data_fetcher, StepFetcher
        ):
            return "the step takes several at once"
        if not all(isinstance(loader, DataLoader) for loader in loaders):
            return "they do not come from a DataLoader"
        start, end = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        reader = batches.find_reader(start, 0) or batches.find_reader(end, 1)
        return reader and f"{reader} reads each"

    def _gather(self, batches: Batches, stage: str, number: int) -> list[Encoded]:
        trainer, adapter, limit = (
            self.trainer,
            self.trainer.strategy._adapter,
            self.max_batches[number],
        )
        has_several = len(self.max_batches) > 1
        keeps_output = stage == "predict" or batches.find_reader(f"on_{stage}_batch_end", 0)
        loop: Any = self

        def compute(index: int, data: Any) -> Record:
            before = _mark_buffers(trainer.lightning_module)
            with adapter.alone(), batches.recording(self, data, loader=number) as (batch, record):
                given = loop._build_kwargs(batch, index, number if has_several else None)
                arguments = loop._build_step_args_from_hook_kwargs(given, f"{stage}_step")
                output = call._call_strategy_hook(trainer, f"{stage}_step", *arguments)
            after = _mark_buffers(trainer.lightning_module)
            buffer = next((name for name in after if after[name] != before.get(name)), None)
            return record | {"output": output if keeps_output else None, "buffer": buffer}

        if not limit:
            return []
        data = data_of(_without_index_wrapper(self._combined_loader.flattened[number].whole))
        data, most = (
            dataclasses.replace(data, stays_on_the_cpu=True),
            None if math.isinf(limit) else int(limit),
        )
        return evaluation.gather(adapter.calls, data, compute, self._draws, most)


class _Evaluation(_SharedOut, EvaluationLoop):
    pass


class _Prediction(_SharedOut, PredictionLoop):
    pass


class _Gathered(StepFetcher):
    """Gives the loop itself in place of each batch, and so finds its way to `replay_or`."""

    def __init__(
        self, batches: Batches, records: list[list[Encoded]], device: torch.device
    ) -> None:
        super().__init__()
        self._batches, self._left = batches, sum(map(len, records))
        # The device has room for one batch's outputs, and maybe not for all.
        self._places: Iterator[tuple[int, int, Record]] = (
            (loader, index, record.decode(device))
            for loader, own in enumerate(records)
            for index, record in enumerate(own)
        )

    def __next__(self) -> "_Gathered":
        self._dataloader_idx, self._batch_idx, self._record = next(self._places)
        self._left -= 1
        self.done = not self._left
        return self

    def replay(self) -> Any:
        self._batches.replay([self._record])
        return self._record["output"]


@contextlib.contextmanager
def _writing_on_the_leader(adapter: Adapter, callbacks: list[Any]) -> Iterator[None]:
    """Every replica has all predictions, so one writes them. The others keep the writers, from
    whose hooks all must come to the same plan."""

    def if_leading(hook: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(hook)
        def guarded(*args: Any, **kwargs: Any) -> None:
            if adapter.leads:
                with adapter.alone():
                    hook(*args, **kwargs)

        return guarded

    with contextlib.ExitStack() as stack:
        for writer in (c for c in callbacks if isinstance(c, pl.callbacks.BasePredictionWriter)):
            hooks = {name: if_leading(getattr(writer, name)) for name in _WRITERS_HOOKS}
            stack.enter_context(replaced(writer, **hooks))
        yield


def _without_index_wrapper(loader: DataLoader[Any]) -> DataLoader[Any]:
    """To predict, Lightning wraps the batch sampler in an object that remembers its last pass."""
    plain = copy.copy(loader)
    vars(plain)["batch_sampler"] = getattr(
        loader.batch_sampler, "_batch_sampler", loader.batch_sampler
    )
    return plain


def _mark_buffers(module: Any) -> dict[str, object]:
    """A batch's changes to them are undone, so they cannot add up as in a run in order."""
    return {
        name: id(buffer) if buffer.is_inference() else mark(buffer)
        for name, buffer in module.named_buffers()
    }
