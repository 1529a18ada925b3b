"""The leader's side of `results.py`: writing the files that a FabricModel job leaves."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shoal.common.job.output import is_url, open_filesystem
from shoal.notebook import results
from shoal.notebook.callbacks import CallbackState
from shoal.notebook.trainee import Trainee
from shoal.training import Run
from shoal.training.checkpoint.retries import retrying
from shoal.training.state import codec


class ResultWriter:
    def __init__(self, run: Run, trainee: Trainee) -> None:
        self._run, self._trainee = run, trainee
        self._failures: dict[str, str] = {}
        """Why this replica could not write a file, by its name."""

    def save_weights(self, label: str) -> None:
        parts = self._trainee.module, self._trainee.optimizer_state
        for part, name in zip(parts, results.weight_files(label), strict=True):
            self._write(part.state_dict(), name)

    def save_loss_function(self) -> None:
        if (loss_function := self._trainee.tracked().get("loss_function")) is not None:
            self._write(loss_function.state_dict(), results.LOSS_FILE)

    def save_epoch(self, number: int) -> None:
        try:
            self.save_weights(str(number))
        except Exception as error:
            names = results.weight_files(str(number))
            self._fail_later(names, f"the weights of epoch {number} were not saved", error)

    def save_callbacks(self, callbacks: list[Any]) -> None:
        """As plain values and tensors, so that the notebook loads no pickled code."""
        tensors: list[Tensor] = []

        def keep(_path: object, tensor: Tensor) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        states = [CallbackState(callback).state_dict() for callback in callbacks]
        self._write((codec.encode(states, (), keep), tensors), results.CALLBACKS_FILE)

    def export(self, features: Any) -> None:
        """As ONNX. `features` are those of a sample batch."""
        path = self._run.output_dir / results.ONNX_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            any_size = ({0: torch.export.Dim.AUTO},)
            module = self._trainee.module.eval()
            torch.onnx.export(module, (features,), path, dynamic_shapes=any_size, verbose=False)
            if not self._run._outputs.upload():
                raise OSError(f"it could not be uploaded to {self._run._outputs.location}")
        except Exception as error:
            self._fail_later([results.ONNX_FILE], "the model could not be saved as ONNX", error)

    def list_the_requested(self, names: list[str]) -> None:
        text = json.dumps({name: self._failures.get(name, "") for name in names})
        filesystem, root = open_filesystem(self._run._outputs.location)
        path = f"{root}/{results.REQUESTED_FILE}"
        self._retrying(lambda: filesystem.pipe_file(path, text.encode()))

    def _write(self, value: object, name: str) -> None:
        self._retrying(lambda: self._run._save(value, name))

    def _retrying(self, write: Callable[[], object]) -> None:
        retrying(write, is_local=not is_url(self._run._outputs.location))

    def _fail_later(self, names: Iterable[str], what: str, error: Exception) -> None:
        """The final weights are worth more, so train() raises only once the model has them."""
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        self._failures |= dict.fromkeys(names, f"{what} ({reason})")
        self._run._note(f"warning: {what}, so train() will raise at its end: {reason}")
