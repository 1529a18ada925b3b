"""Lightning's fit loop, with Shoal's steps round its own epoch loop.

That loop runs on every replica as it would on rank 0 of DDP, with its batch numbers, hooks and
validation. Only the batches' computation is shared out, in `optimization.py`.
"""

import copy
import dataclasses
import functools
import math
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from shoal.errors import UsageError
from shoal.training.adapters.adapter import Adapter
from shoal.training.adapters.lightning import refusals
from shoal.training.adapters.lightning.batches import Batches
from shoal.training.adapters.lightning.library import FitLoop, call, pl
from shoal.training.adapters.lightning.optimization import SharedOptimization, StepBatches
from shoal.training.adapters.lightning.state import FitProgress
from shoal.training.adapters.virtual_devices import PerDevice, data_of
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.patching import replaced


def adapt(trainer: Any) -> None:
    loop, connector = trainer.fit_loop, trainer._checkpoint_connector
    loop.__class__, loop.epoch_loop.automatic_optimization.__class__ = _Fit, SharedOptimization
    restore = connector._restore_modules_and_callbacks

    def restore_later(path: Any = None, *args: Any, **kwargs: Any) -> None:
        """Only a job that starts afresh loads `ckpt_path`, and only its loop knows that."""
        if trainer.state.fn == "fit":
            load = functools.partial(restore, path, *args, **kwargs)
            loop.start_from = path and refusals.refusing_stale_copies(trainer, load)
        else:
            restore(path, *args, **kwargs)

    connector._restore_modules_and_callbacks = restore_later


class _Fit(FitLoop):
    start_from: Any = None

    @property
    def _adapter(self) -> Adapter:
        adapter: Adapter = self.trainer.strategy._adapter
        return adapter

    def run(self) -> None:
        trainer, adapter = self.trainer, self._adapter
        self.setup_data()
        if self.skip:
            return
        refusals.check_optimizer(trainer.optimizers)
        batches = Batches(trainer)
        spec = self._describe(batches)
        self.reset()
        self.on_run_start()
        self._track()
        progress = FitProgress(adapter, trainer, batches, spec.data)
        reporting = trainer.strategy._reporting
        reporting.on_taking_over = functools.partial(self._begin_as_the_leader, progress)
        with adapter.training(spec, progress) as driver:
            if driver:
                validation = self.epoch_loop.val_loop
                watching = progress.data.watching(driver.feed, "on_validation_epoch_end")
                with replaced(validation, on_run_end=watching(validation.on_run_end)):
                    self._train(driver, spec, batches, progress)
        reporting.on_taking_over = lambda: None
        _ = self.done  # It says why the training has ended.
        self.on_run_end()

    def _describe(self, batches: Batches) -> LoopSpec:
        trainer, devices = self.trainer, self.trainer.strategy._devices
        loader, accumulation = self._combined_loader.iterables, trainer.accumulate_grad_batches
        if not isinstance(loader, PerDevice):
            raise UsageError(
                "there are several training loaders, whose batches Shoal cannot share out; give "
                "one DataLoader over a dataset that joins them, such as a StackDataset"
            )
        shuffles = trainer._accelerator_connector.use_distributed_sampler and devices.count > 1
        whole = (
            _shuffled(loader.whole) if shuffles and not trainer.overfit_batches else loader.whole
        )
        data = dataclasses.replace(data_of(whole), stays_on_the_cpu=True)
        devices.announce(loader.batch_size, accumulation)
        count = accumulation * devices.count
        start, end = "on_train_batch_start", "on_train_batch_end"
        is_read = batches.find_reader(start, 0) or batches.find_reader(end, 1)
        limit = self._combined_loader.limits[0]
        return LoopSpec(
            data,
            count,
            epochs=None if self.max_epochs == -1 else self.max_epochs - trainer.current_epoch,
            sets_the_datasets_epoch=True,
            max_steps=None if self.max_steps == -1 else self.max_steps - trainer.global_step,
            batches_per_epoch=None if math.isinf(limit) else int(limit) * devices.count,
            common=range(0, count, devices.count) if is_read else range(0),
        )

    def _track(self) -> None:
        trainer, adapter = self.trainer, self._adapter
        adapter.calls.manager.job.state.attributes.adapted.add(trainer.lightning_module)
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        adapter.track(
            model=trainer.lightning_module,
            optimizer=trainer.optimizers[0],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            **{
                f"scheduler{f'_{n}' * bool(n)}": scheduler for n, scheduler in enumerate(schedulers)
            },
        )

    def _train(
        self, driver: Driver, spec: LoopSpec, batches: Batches, carried: FitProgress
    ) -> None:
        trainer, adapter, epoch_loop = self.trainer, self._adapter, self.epoch_loop
        progress = adapter.calls.manager.job.progress
        if self.start_from and progress.step == progress.first_step:
            self._start_from_a_checkpoint(driver)
        keeps_outputs = bool(batches.find_reader("on_train_batch_end", 0))
        while step := driver.begin_step():
            adapter.notice_the_leader()
            trainer.strategy._devices.check_size(spec.micro_batches)
            with carried.as_of_now():
                carried.data.begin_step(driver.feed, begins_epoch=progress.offset == 0)
                if progress.offset == 0:
                    with carried.data.watching(driver.feed, "on_train_epoch_start"):
                        self.on_advance_start()
                    epoch_loop.reset()
                fetcher = StepBatches(trainer, batches, driver, keeps_outputs=keeps_outputs)
                if not self._take_a_step(fetcher) or step.ends_epoch or epoch_loop.done:
                    step.ends_epoch = True
                    with carried.data.watching(driver.feed, "on_train_epoch_end"):
                        self.on_advance_end()
                    self._agree()
            if trainer.should_stop and self._can_stop_early:
                return
            adapter.end_step(driver)

    def _take_a_step(self, fetcher: StepBatches) -> bool:
        """False if a hook has ended the epoch."""
        trainer, epoch_loop, manager = self.trainer, self.epoch_loop, self._adapter.calls.manager
        wishes_to_stop = False
        for left in reversed(range(fetcher.count)):
            try:
                epoch_loop.advance(fetcher)
            except StopIteration:
                return False
            # A step is whole or nothing, so a wish to stop waits for its last batch.
            wishes_to_stop |= trainer.should_stop
            trainer.should_stop = wishes_to_stop and not left
            if not left:
                self._agree()
            rounds = manager.round
            epoch_loop.on_advance_end(None)
        if manager.round != rounds:  # It has validated.
            self._agree()
        return True

    def _agree(self) -> None:
        """A callback may decide by the clock, or on the leader alone."""
        trainer = self.trainer
        trainer.should_stop = self._adapter.from_leader(
            "deciding", lambda: bool(trainer.should_stop)
        )

    def _begin_as_the_leader(self, progress: FitProgress) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if bar := trainer.progress_bar_callback:
            bar.enable()
            bar.on_train_start(trainer, module)
            bar.on_train_epoch_start(trainer, module)
        for hook in ("on_fit_start", "on_train_start"):
            for callback in progress.callbacks:
                if not type(callback).__module__.startswith(pl.__name__):
                    again = functools.partial(getattr(callback, hook), trainer, module)
                    progress.repeat_on_the_leader(callback, hook, again)
            again = functools.partial(call._call_lightning_module_hook, trainer, hook)
            progress.repeat_on_the_leader(module, hook, again)

    def _start_from_a_checkpoint(self, driver: Driver) -> None:
        """One of Lightning's own. It was written half way through a step's hooks, so its counters
        are set to where the next step begins."""
        trainer, epoch_loop = self.trainer, self.epoch_loop
        first_step, first_epoch = trainer.global_step, trainer.current_epoch
        self.start_from()
        trainer._checkpoint_connector.restore_training_state()
        trainer._checkpoint_connector.resume_end()
        for loop in (self, epoch_loop, epoch_loop.val_loop, epoch_loop.automatic_optimization):
            loop.on_iteration_done()
        batches, begun = epoch_loop.batch_progress, self.epoch_progress.current.started
        is_over = batches.is_last_batch or batches.current.processed in (0, self.max_batches)
        offset = 0 if is_over else batches.current.processed // trainer.accumulate_grad_batches
        epoch = begun - (not is_over)
        for tracker in (self.epoch_progress.total, self.epoch_progress.current):
            vars(tracker).update(ready=begun, started=begun, processed=epoch, completed=epoch)
        done = offset * trainer.accumulate_grad_batches
        unfinished = 0 if is_over else batches.current.processed - done
        for tracker, count in (
            (batches.total, batches.total.processed - unfinished),
            (batches.current, done),
        ):
            vars(tracker).update(dict.fromkeys(vars(tracker), count))
        epoch_loop._batches_that_stepped = trainer.global_step
        driver.skip_to(trainer.global_step - first_step, epoch - first_epoch, offset)


def _shuffled(loader: Any) -> Any:
    """Under DDP, Lightning shuffles a training loader even if that has no `shuffle=True`."""
    if not isinstance(loader, DataLoader):
        return loader
    loader = copy.copy(loader)
    vars(loader)["batch_sampler"] = batches = copy.copy(loader.batch_sampler)
    holder = loader if batches is None else batches
    if type(getattr(holder, "sampler", None)) is SequentialSampler:
        vars(holder)["sampler"] = RandomSampler(holder.sampler.data_source)
    return loader
