"""What each replica of a FabricModel job does."""

import functools
import json
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shoal.common.control.messages import REPLICA_VARIABLE, ReplicaConfig
from shoal.errors import UsageError
from shoal.notebook import results
from shoal.notebook.batched import as_samples
from shoal.notebook.callbacks import CallbackState, Driver, Logger
from shoal.notebook.result_writer import ResultWriter
from shoal.notebook.trainee import Metric, Trainee, accuracy
from shoal.training import Run, Step, join
from shoal.training.data.batches import to_device


@dataclass(frozen=True)
class Recipe:
    """The arguments of FabricModel."""

    trainee: Trainee
    datasets_function: Callable[[], Any]
    collate: Callable[[list[Any]], Any] | None = None
    worker_logger: object | None = None
    callbacks: list[Any] = field(default_factory=list)
    step_function: Callable[..., Any] | None = None
    test_function: Callable[..., Any] | None = None
    function_arguments: object = None
    saves_onnx: bool = False


@dataclass(frozen=True)
class Schedule:
    """Those of its `train`. Frequencies count epochs, and 0 is never."""

    epochs: int
    batch_size: int
    global_batch_size: int
    loaders: int
    validation_freq: int
    checkpoint_freq: int
    seed: int


@functools.cache
def joined(seed: int) -> Run:
    """A script under a launcher may train several times, and joins once."""
    set_folders()
    # A scheduler looks for a mark of its own on the optimizer, which pickling has removed.
    warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
    return join(seed=seed)


def set_folders() -> None:
    """The variables that IBM's scripts read, some of them before they train."""
    folder = str(Path.cwd())
    os.environ.setdefault("DATA_DIR", folder)
    if config := os.environ.get(REPLICA_VARIABLE):
        folder = msgspec.json.decode(config, type=ReplicaConfig).local_dir
        Path(folder).mkdir(parents=True, exist_ok=True)
    for name in ("RESULT_DIR", "LOG_DIR"):
        os.environ.setdefault(name, folder)


def train(recipe: Recipe, schedule: Schedule, driver: Driver | None = None) -> None:
    """A `driver` is given where there is no notebook to feed one."""
    _Training(joined(schedule.seed), recipe, schedule, driver).run()


class _Training:
    def __init__(self, run: Run, recipe: Recipe, schedule: Schedule, driver: Driver | None) -> None:
        self._run, self._recipe, self._schedule, self._driver = run, recipe, schedule, driver
        self._trainee, self._logger = recipe.trainee, Logger(recipe.worker_logger)
        self._train_set, self._test_set = _datasets(recipe.datasets_function())
        self._state: dict[str, Any] = {"epoch": -1, "iterations": 0, "tests": []}
        self._own_batches = 0
        self._writer = ResultWriter(run, recipe.trainee)

    def run(self) -> None:
        run, trainee, schedule = self._run, self._trainee, self._schedule
        trainee.move_to(run.device)
        trainee.module.train()
        callbacks = {
            f"callback_{n}": CallbackState(c) for n, c in enumerate(self._recipe.callbacks)
        }
        for callback in self._recipe.callbacks:
            callback.model = trainee.model
            callback.params = {"epochs": schedule.epochs, "optimizer": trainee.optimizer}
        run.track(**trainee.tracked(), **callbacks, fabric=self._state)
        steps = run.steps(
            self._train_set,
            batch_size=schedule.batch_size,
            global_batch_size=schedule.global_batch_size,
            epochs=schedule.epochs,
            collate_fn=self._recipe.collate,
            num_workers=schedule.loaders,
        )
        per_epoch = -(-len(self._train_set) // schedule.global_batch_size)
        run._checkpoint_every(per_epoch * schedule.checkpoint_freq)
        self._logger.tell("on_train_begin")
        for step in steps:
            self._take(step)
        self._logger.tell("on_train_end")
        if run.is_leader:
            self._save_the_results()

    def _take(self, step: Step) -> None:
        state, epoch = self._state, step.epoch - self._run._progress.first_epoch
        if state["epoch"] != epoch:
            state["epoch"] = epoch
            self._call_back("on_epoch_begin", epoch)
        for batch in step:
            size = _size_of(batch, self._schedule.batch_size)
            loss, metrics = self._compute(batch)
            step.backward(loss)
            step.add(samples=size, batches=1, **{f"sum_{k}": v * size for k, v in metrics.items()})
            self._own_batches += 1
            if self._recipe.worker_logger:
                own = {"loss": loss.item(), **metrics}
                self._logger.train(own, self._own_batches, epoch, self._run.world_size)
        self._trainee.step()
        totals = dict(step.totals)
        samples = int(totals.pop("samples"))
        state["iterations"] += int(totals.pop("batches"))
        means = {name.removeprefix("sum_"): total / samples for name, total in totals.items()}
        self._log(epoch, loss=step.loss, **means, samples=samples, workers=self._run.world_size)
        if step.ends_epoch:
            self._end_epoch(epoch)

    def _compute(self, batch: Any) -> tuple[Tensor, dict[str, float]]:
        if self._recipe.step_function:
            return self._compute_in_the_users_way(batch)
        output, target = self._forward(batch)
        return self._trainee.loss(output, target), self._trainee.measure(output, target)

    def _forward(self, batch: Any) -> tuple[Any, Any]:
        features, target = _pair(batch)
        return self._trainee.module(features), target

    def _compute_in_the_users_way(self, batch: Any) -> tuple[Tensor, dict[str, float]]:
        """It runs backward itself. A loss that is linear in the parameters hands those gradients
        on to the step, with the user's loss as its value."""
        assert self._recipe.step_function is not None
        arguments = _Model(self._trainee), batch, _percentage, None, self._recipe.function_arguments
        percentage, loss = self._recipe.step_function(*arguments)
        linear = torch.zeros((), device=self._run.device, requires_grad=True)
        for parameter in self._trainee.module.parameters():
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                linear = linear + ((parameter - parameter.detach()) * gradient).sum()
        value = loss.item() if isinstance(loss, Tensor) else float(loss)
        return linear + value, {"accuracy": float(percentage) / 100}

    def _end_epoch(self, epoch: int) -> None:
        if self._test_set is not None and _is_due(epoch, self._schedule.validation_freq):
            metrics = self._test()
            self._state["tests"].append({"epoch": epoch, **metrics})
            self._logger.test(metrics, self._own_batches, epoch)
            self._log(epoch, **{f"test_{name}": value for name, value in metrics.items()})
        is_saved = _is_due(epoch, self._schedule.checkpoint_freq)
        self._call_back("on_epoch_end", epoch, is_saved and self._run.is_leader)
        if is_saved and self._recipe.callbacks:
            self._follow_the_leaders_callbacks()
        if is_saved and self._run.is_leader:
            self._writer.save_epoch(epoch + 1)

    def _test(self) -> dict[str, float]:
        recipe, trainee, size = self._recipe, self._trainee, self._schedule.batch_size
        batches: dict[str, Any] = {"batch_size": size, "collate_fn": recipe.collate}

        def measure(batch: Any) -> dict[str, Any]:
            output, target = self._forward(batch)
            return {"loss": trainee.loss(output, target), **trainee.measure(output, target)}

        def predict(work: Metric) -> Any:
            return self._run.predict(self._test_set, lambda b: work(*self._forward(b)), **batches)

        def in_the_users_way(_: object) -> dict[str, Any]:
            assert recipe.test_function is not None
            loader = _OnDevice(
                DataLoader(self._test_set, size, collate_fn=recipe.collate), self._run.device
            )
            return {
                "loss": recipe.test_function(_Model(trainee), loader, recipe.function_arguments)
            }

        if recipe.test_function:  # It wants the whole set, so one replica calls it.
            return self._run.evaluate([0], in_the_users_way, batch_size=1)
        means = self._run.evaluate(self._test_set, measure, **batches)
        return means | trainee.measure_whole_set(predict)

    def _log(self, epoch: int, **values: float) -> None:
        record = {**values, "epoch": epoch, "iteration": self._state["iterations"]}
        self._run.log(**record)
        if self._driver and self._run.is_leader:
            self._driver.take(record | {"step": self._run._progress.step})

    def _call_back(self, method: str, *arguments: object) -> None:
        for callback in self._recipe.callbacks:
            Logger(callback).tell(method, *arguments)

    def _follow_the_leaders_callbacks(self) -> None:
        """Only they were told to save, and may have noted something as they did."""
        own, leads = list(map(CallbackState, self._recipe.callbacks)), self._run.is_leader
        states = self._run.broadcast([callback.state_dict() for callback in own])
        for callback, state in () if leads else zip(own, states, strict=True):
            callback.load_state_dict(state)

    def _save_the_results(self) -> None:
        recipe, schedule, writer = self._recipe, self._schedule, self._writer
        writer.save_weights("final")
        writer.save_loss_function()
        writer.save_callbacks(recipe.callbacks)
        (self._run.output_dir / "val_dict_list.json").write_text(json.dumps(self._state["tests"]))
        if recipe.saves_onnx:
            collate = recipe.collate or torch.utils.data.default_collate
            features = _pair(collate([self._train_set[0]] * 2))[0]
            writer.export(to_device(features, self._run.device))
        due = (e + 1 for e in range(schedule.epochs) if _is_due(e, schedule.checkpoint_freq))
        names = [name for epoch in due for name in results.weight_files(str(epoch))]
        writer.list_the_requested(names + [results.ONNX_FILE] * recipe.saves_onnx)


class _Model:
    """As the older API hands it to fn_step_train and fn_test."""

    def __init__(self, trainee: Trainee) -> None:
        self._trainee = trainee

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._trainee.model(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainee.model, name)

    def get_optimizer(self) -> Any:
        return self._trainee.optimizer

    def get_loss_function(self) -> Any:
        return self._trainee.loss_function


class _OnDevice:
    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        self._loader, self._device, self.dataset = loader, device, loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterable[Any]:
        return (to_device(batch, self._device) for batch in self._loader)


def _datasets(returned: Any) -> tuple[Any, Any]:
    if (
        not isinstance(returned, tuple | list)
        or len(returned) != 2
        or not hasattr(returned[0], "__len__")
    ):
        raise UsageError("datasets_function must return (train, test): datasets that have a length")
    if any(isinstance(part, DataLoader) for part in returned):
        raise UsageError("datasets_function must return datasets, not DataLoaders; train() batches")
    return as_samples(returned[0]), as_samples(returned[1])


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UsageError("a batch must be (features, labels); fn_batch_collate can make it so")
    return batch[0], batch[1]


def _size_of(batch: Any, usual: int) -> int:
    target = batch[-1] if isinstance(batch, tuple | list) else None
    return len(target) if isinstance(target, Tensor) and target.ndim else usual


def _percentage(output: Any, target: Any) -> float:
    return 100 * float(accuracy(output, target) or 0)


def _is_due(epoch: int, frequency: int) -> bool:
    return frequency > 0 and (epoch + 1) % frequency == 0
