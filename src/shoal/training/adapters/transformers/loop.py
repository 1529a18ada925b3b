"""Trainer's training loop, with Shoal's steps in place of its batches."""

import functools
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import logging
from transformers.optimization import GreedyLR
from transformers.trainer_utils import get_last_checkpoint, has_length

from shoal.errors import ShoalError, UsageError
from shoal.training import clipping
from shoal.training.adapters.fused import fuse_whole_rows_only
from shoal.training.adapters.transformers.gradients import compute_gradients
from shoal.training.adapters.transformers.state import TrainerProgress
from shoal.training.adapters.transformers.trainer import AdaptedTrainer, data_of_prepared
from shoal.training.adapters.virtual_devices import PerDevice
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.patching import replaced


class TrainingLoop:
    def __init__(self, adapted: AdaptedTrainer, ignore_keys: list[str] | None) -> None:
        self._adapted, self._adapter, self._ignore_keys = adapted, adapted.adapter, ignore_keys
        trainer = self._trainer = adapted.trainer
        args, devices = trainer.args, adapted.devices.count
        self._accumulation: int = args.gradient_accumulation_steps
        adapted.devices.announce(trainer._train_batch_size, self._accumulation)
        self._adapter.add_to_the_seed(args.seed)
        trainer.accelerator.free_memory()
        loader = PerDevice(trainer.get_train_dataloader(), devices)
        epochs, per_epoch, _, self._samples, _, self._batches, steps = (
            trainer.set_initial_training_values(args, loader)
        )
        self._spec = LoopSpec(
            data_of_prepared(loader.whole),
            self._accumulation * devices,
            epochs=None if epochs == sys.maxsize else epochs,
            max_steps=steps,
            sets_the_datasets_epoch=True,
            batches_per_epoch=len(loader) * devices if has_length(loader) else None,
        )
        self._init_state = functools.partial(trainer._init_training_state, steps, per_epoch, epochs)
        self._init_state(None, None)
        self._model = self._prepare(loader, steps)
        self._began_at = time.time()
        self._progress = TrainerProgress(adapted, self._spec.data)

    def run(self) -> Any:
        trainer, reporting = self._trainer, self._adapted.reporting
        logging.get_logger("transformers.trainer").info(
            "***** Running training *****\n  %d steps, each of %d samples",
            trainer.state.max_steps,
            trainer.get_total_train_batch_size(trainer.args),
        )
        self._zero_the_totals()
        self._adapter.on_leading(reporting.take_over)
        reporting.begin(lambda: self._emit("on_train_begin"))
        reporting.on_taking_over = self._begin_as_the_leader
        with (
            replaced(trainer.accelerator, clip_grad_norm_=self._clip),
            self._adapter.training(self._spec, self._progress) as driver,
        ):
            if driver:
                self._train(driver)
        self._check_the_best_model()
        output = trainer._finalize_training(None, self._samples, self._began_at)
        reporting.on_taking_over = None
        if trainer.args.load_best_model_at_end:  # A host without that folder gets the leader's.
            self._track()
        return output

    def _prepare(self, loader: PerDevice, steps: int) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if trainer._created_lr_scheduler:
            trainer.lr_scheduler, trainer._created_lr_scheduler = None, False
        self._adapted.shard()
        is_given = trainer.optimizer is not None
        trainer.create_optimizer()
        if getattr(trainer.optimizer, "_is_accelerate_prepared", False):
            trainer.optimizer = trainer.optimizer.optimizer
        optimizer = self._optimizer = trainer.optimizer
        if self._adapter.sharded:
            self._adapter.sharded.prepare(optimizer)
        if not is_given and trainer.args.device.type == "cpu" and optimizer.defaults.get("fused"):
            fuse_whole_rows_only(optimizer)
        trainer.create_scheduler(num_training_steps=steps)
        model, trainer.optimizer = trainer.accelerator.prepare(trainer.model, optimizer)
        trainer.model_wrapped, handler.model, handler.train_dataloader = (
            model,
            trainer.model,
            loader,
        )
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        self._track()
        return model

    def _track(self) -> None:
        trainer = self._trainer
        self._adapter.track(
            model=trainer.model,
            optimizer=self._optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )

    def _zero_the_totals(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer._tr_loss, trainer._total_loss_scalar = (
            torch.zeros((), device=trainer.args.device),
            0.0,
        )
        trainer._initial_global_step = trainer._globalstep_last_logged = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen

    def _train(self, driver: Driver) -> None:
        trainer, adapter = self._trainer, self._adapter
        progress = adapter.calls.manager.job.progress
        if self._adapted.start_from and progress.step == progress.first_step:
            self._start_from_a_checkpoint(driver)
        evaluate = functools.partial(self._evaluate, trainer._evaluate)
        save = functools.partial(self._save, trainer._save_checkpoint)
        handler, data = trainer.callback_handler, self._progress.data
        watched = {
            event: data.watching(driver.feed, event)(getattr(handler, event))
            for event in ("on_epoch_begin", "on_epoch_end", "on_evaluate")
        }
        with (
            replaced(trainer, _evaluate=evaluate, _save_checkpoint=save),
            replaced(handler, **watched),
        ):
            while driver.begin_step():
                adapter.notice_the_leader()
                self._adapted.devices.check_size(self._spec.micro_batches)
                self._take_a_step(driver, progress.epoch - progress.first_epoch, progress.offset)
                is_last = trainer.state.global_step >= trainer.state.max_steps
                if trainer.control.should_training_stop and not is_last:
                    return
                adapter.end_step(driver)

    def _take_a_step(self, driver: Driver, epoch: int, offset: int) -> None:
        trainer, state, step = self._trainer, self._trainer.state, driver.open_step
        self._progress.data.begin_step(driver.feed, begins_epoch=offset == 0)
        if trainer.args.eval_on_start and state.global_step == trainer._initial_global_step:
            trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
        if offset == 0:
            self._emit("on_epoch_begin")
        self._emit("on_step_begin")
        batches = -(-driver.feed.micro_batches // self._adapted.devices.count)
        compute_gradients(self._adapted, driver, self._model)
        if math.isfinite(step.loss) or not trainer.args.logging_nan_inf_filter:
            trainer._tr_loss += step.loss
        else:  # The mean so far stands in for it.
            trainer._tr_loss *= 1 + 1 / (1 + state.global_step - trainer._globalstep_last_logged)
        for _ in range(batches - 1):
            self._emit("on_substep_end")
        norm, rate = self._update()
        state.global_step += 1
        state.epoch = epoch + (offset * self._accumulation + batches) / self._batches
        follow_up = functools.partial(self._follow_up, norm, rate, epoch)
        follow_up("on_step_end")
        step.ends_epoch = step.ends_epoch or trainer.control.should_epoch_stop
        if step.ends_epoch or trainer.control.should_training_stop:
            follow_up("on_epoch_end")

    def _update(self) -> tuple[Any, float]:
        """Returns the gradient's norm and the learning rate."""
        trainer = self._trainer
        norm = trainer._clip_grad_norm(self._model) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(self._model, grad_norm=norm)
        self._emit("on_pre_optimizer_step")
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        trainer.optimizer.step()
        self._emit("on_optimizer_step")
        rate = trainer._get_learning_rate()
        follows_metrics = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        if not (follows_metrics or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        self._model.zero_grad()
        return norm, rate

    def _clip(self, parameters: Any, max_norm: float) -> torch.Tensor:
        self._trainer.accelerator.unscale_gradients()
        return clipping.clip_grad_norm_(
            parameters, max_norm, self._adapter.calls.sharding.join_rows
        )

    def _follow_up(self, norm: Any, rate: float, epoch: int, event: str) -> None:
        """Logs, evaluates and saves, as the leader's callbacks ask."""
        trainer = self._trainer
        self._emit(event)
        self._agree()
        control = trainer.control
        has_work = control.should_log or control.should_evaluate or control.should_save
        trainer._maybe_log_save_evaluate(
            *(trainer._tr_loss, norm, self._model, None, epoch, self._ignore_keys, self._began_at),
            learning_rate=rate,
        )
        if has_work:
            self._agree()

    def _agree(self, value: Any = None) -> Any:
        """A callback may decide by the clock, or on the leader alone."""
        trainer, reporting = self._trainer, self._adapted.reporting
        wishes, reporting.runs, value = self._adapter.from_leader(
            "following the callbacks", lambda: (vars(trainer.control), reporting.runs, value)
        )
        vars(trainer.control).update(wishes)
        return value

    def _evaluate(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = real(*args, **kwargs)
        return metrics | self._agree({k: v for k, v in metrics.items() if isinstance(v, float)})

    def _save(self, real: Any, *args: Any, **kwargs: Any) -> None:
        def save() -> str | None:
            real(*args, **kwargs)
            best: str | None = self._trainer.state.best_model_checkpoint
            return best

        trainer, sharded = self._trainer, self._adapter.sharded
        optimizer = None if trainer.args.save_only_model else self._optimizer
        trainer.store_flos()
        whole = sharded.on_the_leader(save, optimizer) if sharded else save
        trainer.state.best_model_checkpoint = self._adapter.change_files("saving", whole)

    def _emit(self, event: str) -> None:
        trainer = self._trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control)

    def _begin_as_the_leader(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler

        def begin(callbacks: list[Any]) -> None:
            with replaced(handler, callbacks=callbacks):
                handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)

        begin(self._adapted.reporting.callbacks)
        for callback in self._progress.callbacks:
            again = functools.partial(begin, [callback])
            self._progress.repeat_on_the_leader(callback, "on_train_begin", again)

    def _start_from_a_checkpoint(self, driver: Driver) -> None:
        """One of Trainer's own. A job that has begun has a later state than any of them."""
        trainer, handler, path = (
            self._trainer,
            self._trainer.callback_handler,
            self._adapted.start_from,
        )
        if path is True and not (path := get_last_checkpoint(trainer.args.output_dir)):
            raise UsageError(
                f"resume_from_checkpoint is True, and {trainer.args.output_dir} holds none; leave "
                "it out, since a job on Shoal resumes by itself"
            )
        trainer._load_from_checkpoint(path)
        originals = list(handler.callbacks)
        with replaced(handler, callbacks=list(originals)):
            epochs, batches = self._init_state(path, None)
            for restored in (c for c in handler.callbacks if c not in originals):
                twin = next(c for c in originals if type(c) is type(restored))
                vars(twin).update(vars(restored))
        # Trainer would put all the moments on the device, of which a shard takes only its own rows.
        with replaced(
            torch, load=_onto_the_cpu(torch.load) if self._adapter.sharded else torch.load
        ):
            trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)
        trainer.control.should_training_stop = False
        self._zero_the_totals()
        driver.skip_to(trainer.state.global_step, epochs, batches // self._accumulation)

    def _check_the_best_model(self) -> None:
        """Trainer would only warn, and go on with the last weights."""
        best = self._trainer.args.load_best_model_at_end and self._trainer.state.best_global_step
        folder = Path(self._trainer.args.output_dir, f"checkpoint-{best}")
        if (
            best
            and self._adapter.leads
            and self._trainer.args.save_strategy != "no"
            and not folder.is_dir()
        ):
            raise ShoalError(
                f"load_best_model_at_end needs {folder}, which the last leader's host lacks; give "
                "an output_dir that all hosts share, and save at every evaluation"
            )


def _onto_the_cpu(load: Any) -> Any:
    return lambda path, **options: load(path, **options | {"map_location": "cpu"})
