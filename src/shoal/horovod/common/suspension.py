"""An elastic program's last commit, kept in the output folder while its job is stopped."""

import contextlib
import hmac
import io
import os
import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch
from fsspec.implementations.local import LocalFileSystem

from shoal.common.checkpoint_format import layout
from shoal.common.job import output
from shoal.errors import ShoalError

_SIGNATURE_SIZE = 32
_PASSED = ".passed"


class Commit(NamedTuple):
    number: int
    size: int
    state: dict[str, Any]
    function: str
    """The one under `elastic.run`."""


def why_unsavable(state: object) -> str:
    kind = type(state)
    owner = next(base for base in kind.__mro__ if "save" in vars(base))
    if owner.__module__.startswith("shoal.") and owner.__name__ != "State":
        return ""
    return (
        f"Shoal cannot write a {kind.__name__} to disk, since it has a `save` of its own; keep its "
        "values in a TorchState, a KerasState or an ObjectState, or end the job with `shoal delete`"
    )


class CommitFile:
    """A state may hold any object. Only a file that this job signed is unpickled freely."""

    def __init__(self, output_dir: str, token: str) -> None:
        self._location, self._key = output_dir, token.encode()
        self._files, self._root = output.open_filesystem(output_dir)

    def save(self, commit: Commit) -> None:
        """Raises OSError if it cannot be written."""
        torch.save(tuple(commit), buffer := io.BytesIO(), cloudpickle)
        path = f"{self._root}/{layout.HOROVOD_COMMIT}{commit.number}.pt"
        is_local = isinstance(self._files, LocalFileSystem)  # An object appears whole by itself.
        try:
            if is_local:
                self._files.makedirs(self._root, exist_ok=True)
            with self._files.open(path + ".new" * is_local, "wb") as file:
                file.write(self._sign(buffer.getbuffer()))
                file.write(buffer.getbuffer())
                if is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if is_local:
                self._files.mv(f"{path}.new", path)
        except Exception as error:  # Each file system has errors of its own.
            raise OSError(f"cannot write to {self._location} ({error})") from error
        self.remove(but=path)

    def load(self) -> Commit | None:
        if not (paths := self._paths()):
            return None
        if self._files.exists(paths[-1] + _PASSED):
            raise ShoalError(
                f"the job has trained on since it wrote {paths[-1]}. If the script loads a later "
                "checkpoint of its own, remove that file; to go back to it, remove "
                f"{paths[-1]}{_PASSED}"
            )
        with self._files.open(paths[-1], "rb") as file:
            signature, body = file.read(_SIGNATURE_SIZE), file.read()
        is_own = hmac.compare_digest(signature, self._sign(body))
        try:
            return Commit(*torch.load(io.BytesIO(body), "cpu", weights_only=not is_own))
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ShoalError(
                f"{paths[-1]} is damaged, or holds objects that only the job which wrote it may "
                "load; continue that job with `shoal resume`, or remove the file to start afresh"
            ) from error

    def mark_as_passed(self) -> bool:
        """The script may now have later checkpoints of its own, which loading this would undo.
        False if it must be tried again."""
        with contextlib.suppress(Exception):
            for path in self._paths():
                self._files.pipe_file(path + _PASSED, b"")
            return True
        return False

    def remove(self, but: str = "") -> None:
        with contextlib.suppress(Exception):
            for path in self._paths():
                with contextlib.suppress(FileNotFoundError):
                    self._files.rm(path + _PASSED)
                if path.rpartition("/")[2] != but.rpartition("/")[2]:
                    self._files.rm(path)

    def _paths(self) -> list[str]:
        """The furthest last."""
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        numbered = ((layout.commit_number(path), path) for path in paths)
        return [path for _, path in sorted((n, path) for n, path in numbered if n is not None)]

    def _sign(self, body: bytes | memoryview) -> bytes:
        return hmac.digest(self._key, body, "sha256")
