"""FabricModel: a model that is defined in cells, and trained on whatever is free."""

import functools
import importlib.util
import inspect
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal.api import functions
from shoal.api.job import Job, checked
from shoal.api.submitting import resolve
from shoal.api.watching import watch
from shoal.backends.choice import backend_for
from shoal.client.download import zipped
from shoal.client.progress import say
from shoal.client.request.hardware import Hardware, as_count
from shoal.client.request.options import Options
from shoal.common.job import output
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.errors import ShoalError, UsageError
from shoal.kubernetes.client.known_clusters import Cluster
from shoal.notebook import placing, results, training
from shoal.notebook.callbacks import CallbackState, Driver, EpochPrinter
from shoal.notebook.trainee import Trainee
from shoal.training.checkpoint.store import CheckpointStore
from shoal.training.state import codec

_MOST = 10**9


class FabricModel:
    """Takes a PyTorch model, or a Keras 3 model on the torch backend.

    `datasets_function` runs on the workers, and returns (train, test) datasets of (x, y). The
    keywords from `driver_logger` on are those of the older API.
    """

    job_id: str | None
    """The name of the latest job, as `shoal.get` and the command line know it."""

    def __init__(
        self,
        model: Any,
        datasets_function: Callable[[], Any],
        loss_function: Any,
        optimizer: Any,
        metrics: Any = None,
        worker_logger_callback: object | None = None,
        driver_logger_callback: object | None = None,
        save_to_onnx: bool = False,
        keras_custom_objects: dict[str, Any] | None = None,
        fn_batch_collate: Callable[[list[Any]], Any] | None = None,
        *,
        driver_logger: object | None = None,
        worker_logger: object | None = None,
        user_callback: Any = None,
        enable_onnx: bool = False,
        fn_step_train: Callable[..., Any] | None = None,
        fn_test: Callable[..., Any] | None = None,
        fn_args: object = None,
    ) -> None:
        if not callable(datasets_function):
            raise UsageError("datasets_function must be a function that returns (train, test)")
        if (save_to_onnx or enable_onnx) and not importlib.util.find_spec("onnxscript"):
            raise UsageError("saving as ONNX needs another package: pip install onnxscript")
        keras = sys.modules.get("keras")
        self._env = {}
        if keras and isinstance(model, keras.Model):
            from shoal.notebook.keras_trainee import KerasTrainee

            custom, self._env = keras_custom_objects, {"KERAS_BACKEND": "torch"}
            trainee: Trainee = KerasTrainee(model, loss_function, optimizer, metrics, custom)
        else:
            trainee = Trainee(model, loss_function, optimizer, metrics)
        callbacks = user_callback if isinstance(user_callback, list | tuple) else [user_callback]
        self._recipe = training.Recipe(
            trainee,
            datasets_function,
            fn_batch_collate,
            worker_logger_callback or worker_logger,
            [callback for callback in callbacks if callback is not None],
            fn_step_train,
            fn_test,
            fn_args,
            save_to_onnx or enable_onnx,
        )
        self._driver_logger = driver_logger_callback or driver_logger or EpochPrinter()
        self._own_output: Path | None = None
        self.job_id = None

    def train(
        self,
        epoch_number: int,
        batch_size: int,
        engines_number: int | None = None,
        num_dataloader_threads: int = 4,
        validation_freq: int = 1,
        checkpoint_freq: int = 1,
        effective_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Train on up to `engines_number` devices, and then put the weights into the model.

        `kwargs` are IBM's hardware keywords, `seed`, and the options of `shoal.submit`.
        """
        keywords = {name: kwargs.pop(name) for name in placing.KEYWORDS if name in kwargs}
        choice = placing.choose_hardware(engines_number, keywords)
        hardware, batch_size = choice.hardware, as_count("batch_size", batch_size, 1, _MOST)
        if effective_batch_size is None:
            effective_batch_size = batch_size * hardware.workers * hardware.devices
        schedule = training.Schedule(
            as_count("epoch_number", epoch_number, 1, _MOST),
            batch_size,
            as_count("effective_batch_size", effective_batch_size, batch_size, _MOST),
            as_count("num_dataloader_threads", num_dataloader_threads, 0, 256),
            as_count("validation_freq", validation_freq, 0, _MOST),
            as_count("checkpoint_freq", checkpoint_freq, 0, _MOST),
            as_count("seed", kwargs.pop("seed", 0), 0, _MOST),
        )
        micro_batches, rest = divmod(schedule.global_batch_size, batch_size)
        if rest:
            raise UsageError(f"effective_batch_size must be a multiple of batch_size, {batch_size}")
        if clashes := kwargs.keys() & {"workers", "max_workers", "gpus", "procs", "command"}:
            raise UsageError(f"train() takes no {clashes.pop()}; give engines_number or worker_num")
        options = functions.read_options(
            kwargs, also=(*placing.KEYWORDS, *inspect.signature(self.train).parameters)
        )
        if "SHOAL_WORKER" in os.environ:
            self._train_as_a_replica(schedule)
            return
        if (
            options.output_dir
            and not CheckpointStore(output.normalize(options.output_dir)).is_empty()
        ):
            raise UsageError(
                f"{options.output_dir} holds another training, which would replace this model and "
                "its settings; choose another output_dir, or call resume(job_id) to continue that"
            )
        useful = min(hardware.workers, -(-micro_batches // hardware.devices))
        options, notes = _place(
            options, replace(hardware, workers=useful), choice.insists, keywords
        )
        for note in (*choice.notes, *notes):
            say(note)
        name = options.name or f"{results.NAME_PREFIX}-{secrets.token_hex(4)}"
        options = replace(options, name=name, env=options.env | self._env)
        call = functools.partial(training.train, self._recipe, schedule)
        job = functions.send(call, self._parts(), options)
        self.job_id = job.name
        self._follow(job, is_resumed=False)

    def resume(self, job_id: str | None = None) -> None:
        """Take up a job that was interrupted, or that an earlier kernel left, as `train` would."""
        if (name := job_id or self.job_id) is None:
            raise UsageError("this model has had no job; give a job_id")
        job, self.job_id = functions.get(name), name
        self._follow(job, is_resumed=True)

    def download(self, out_dir: str | os.PathLike[str] = "/tmp", job_id: str | None = None) -> str:
        """Write a job's results to `out_dir`/`job_id`.zip, and print and return that path."""
        if self._own_output and not job_id:
            return results.announced(
                zipped(self._own_output, Path(out_dir), os.environ["SHOAL_JOB"])
            )
        return results.download(out_dir, job_id or self.job_id)

    def _train_as_a_replica(self, schedule: training.Schedule) -> None:
        """The script is a job's command already, and that job's options say where it runs."""
        run, driver = training.joined(schedule.seed), Driver(self._driver_logger)
        if run.is_leader:
            driver.logger.tell("on_train_begin")
        training.train(self._recipe, schedule, driver)
        self._own_output, self.job_id = run.output_dir, os.environ["SHOAL_JOB"]
        if run.is_leader:
            driver.logger.tell("on_train_end")
            results.check_complete(*output.open_filesystem(run._outputs.location), self.job_id)

    def _follow(self, job: Job, *, is_resumed: bool) -> None:
        handle, driver = job._handle, Driver(self._driver_logger)
        lines, metrics = handle.log(), handle.metrics()
        if is_resumed:
            lines.keep_last(0)
            if job.status().status in (State.SUSPENDED, State.FAILED):
                job.resume()

        def feed_the_driver() -> None:
            for line in metrics.read():
                driver.take(msgspec.json.decode(line))

        driver.logger.tell("on_train_begin")
        try:
            status = checked(watch(handle, feed_the_driver, lines))
        except KeyboardInterrupt:
            say(f"the model is as it was; its resume() takes job {job.name} up again")
            raise
        if status.status is State.SUSPENDED:
            raise ShoalError(f"job {job.name} was suspended; this model's resume() continues it")
        weights, optimizer_state, callback_states, *loss_states = results.final_states(handle)
        for state in loss_states:
            self._recipe.trainee.loss_function.load_state_dict(state)
        self._recipe.trainee.module.load_state_dict(weights)
        self._recipe.trainee.optimizer_state.load_state_dict(optimizer_state)
        for callback, state in zip(
            self._recipe.callbacks, codec.decode(*callback_states), strict=False
        ):
            CallbackState(callback).load_state_dict(state)
        driver.logger.tell("on_train_end")
        results.check_complete(*handle.open_output(), job.name)

    def _parts(self) -> dict[str, object]:
        recipe, trainee = self._recipe, self._recipe.trainee
        return {
            "datasets_function": recipe.datasets_function,
            "loss_function": trainee.loss_function,
            "metrics": trainee.metrics,
            "fn_batch_collate": recipe.collate,
            "the worker's logger": recipe.worker_logger,
            "user_callback": recipe.callbacks,
            "fn_step_train": recipe.step_function,
            "fn_test": recipe.test_function,
            "fn_args": recipe.function_arguments,
            "model": trainee.model,
            "optimizer": trainee.optimizer,
        }


def _place(
    options: Options, hardware: Hardware, insists: bool, keywords: dict[str, Any]
) -> tuple[Options, list[str]]:
    spec, notes = resolve(replace(options, command=("python",)))[0], []
    if hardware.device_type != "cpu" and not _has_gpus(spec, hardware):
        if insists:
            raise UsageError(
                f"worker_device_type is {hardware.device_type}, and there is none on "
                f"{spec.backend}; leave it out, or ask for cpu"
            )
        hardware = replace(hardware, device_type="cpu", mig=None)
        notes.append("no GPU was found, so this trains on the CPU")
    on = "ssh" if spec.allocation else spec.backend  # An allocation's nodes are given, like hosts.
    options, idle = placing.as_options(options, on, hardware, keywords)
    return options, notes + idle


def _has_gpus(spec: JobSpec, hardware: Hardware) -> bool:
    if spec.pods is None:
        return backend_for(spec).has_gpus(spec)
    from shoal.kubernetes.client import jobs as cluster_jobs  # It needs an extra.

    resource = placing.gpu_resource(hardware.mig) if hardware.mig else spec.pods.gpu_resource
    cluster = Cluster(spec.pods.context, spec.pods.namespace)
    return cluster_jobs.has_resource(resource or placing.gpu_resource(None), cluster)
