"""The checkpoints in one output folder."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

from fsspec.implementations.local import LocalFileSystem
from msgspec import Struct
from torch import Tensor

from shoal.common.checkpoint_format import layout, manifest
from shoal.common.checkpoint_format.manifest import DamageError
from shoal.common.job import output
from shoal.errors import ShoalError
from shoal.training.checkpoint import tensor_file
from shoal.training.checkpoint.retries import retrying
from shoal.training.state.progress import Progress, Signature
from shoal.training.state.snapshot import Outline, Snapshot

KEPT = 3

T = TypeVar("T")


@dataclass
class Checkpoint:
    progress: Progress
    signature: Signature
    platform: str
    snapshot: Snapshot

    @property
    def position(self) -> layout.Position:
        return self.progress.step, self.progress.call


class _Contents(Struct):
    progress: Progress
    signature: Signature
    platform: str
    outline: Outline
    checksums: dict[str, str]


class CheckpointStore:
    def __init__(self, output_dir: str) -> None:
        self.location = f"{output_dir}/{layout.FOLDER}"
        self.files, root = output.open_filesystem(output_dir)
        self.root = f"{root}/{layout.FOLDER}"
        self._is_local = isinstance(self.files, LocalFileSystem)

    def save(self, checkpoint: Checkpoint) -> None:
        """Either adds a whole checkpoint, or raises and leaves the earlier ones as they were."""
        folder = f"{self.root}/{layout.new_name(checkpoint.position)}"
        try:
            self._write(folder, checkpoint)
        except BaseException:
            self._remove(folder)
            raise
        self._prune(checkpoint.position)

    def load_newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The furthest whole checkpoint. Damaged ones are passed over, but never all of them."""
        damage = []
        try:
            for _, name in self._retrying(lambda: list(self._finished())):
                try:
                    return self._retrying(functools.partial(self._read, name))
                except DamageError as error:
                    damage.append(f"checkpoint {name} is damaged: {error}")
                    warn(damage[-1])
        except ShoalError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise ShoalError(f"cannot read the checkpoints in {self.location}: {error}") from error
        if damage:
            raise ShoalError(
                f"{damage[0]}, and no whole one is left; remove {self.location} to start afresh"
            )
        return None

    def is_empty(self) -> bool:
        with contextlib.suppress(Exception):  # `load_newest` will name the cause.
            return not self._retrying(lambda: any(self._finished()))
        return False

    def holds(self, position: layout.Position) -> bool:
        """A draft does not count: its writer may be dead."""
        with contextlib.suppress(Exception):  # `save` will name the cause.
            return any(at == position for at, _ in self._finished())
        return False

    def _retrying(self, work: Callable[[], T]) -> T:
        return retrying(work, is_local=self._is_local)

    def _all(self) -> list[tuple[layout.Position, str]]:
        """Furthest first."""
        names = self._list(self.root)
        return sorted(((at, name) for name in names if (at := layout.position(name))), reverse=True)

    def _finished(self) -> Iterator[tuple[layout.Position, str]]:
        return (found for found in self._all() if self._is_finished(found[1]))

    def _is_finished(self, name: str) -> bool:
        """One that has lost its manifest since is finished, and damaged."""
        files = self._list(f"{self.root}/{name}")
        return layout.MANIFEST in files or (bool(files) and layout.DRAFT not in files)

    def _list(self, folder: str) -> list[str]:
        try:
            paths = self.files.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def _write(self, folder: str, checkpoint: Checkpoint) -> None:
        self.files.makedirs(folder, exist_ok=True)
        draft = f"{folder}/{layout.DRAFT}"
        self.files.pipe_file(draft, b"")
        checksums = {}
        for name, tensors in _by_file(checkpoint.snapshot).items():
            with self._create(f"{folder}/{name}") as file:
                checksums[name] = tensor_file.write(file, tensors)
        outline = checkpoint.snapshot.outline
        contents = _Contents(
            checkpoint.progress, checkpoint.signature, checkpoint.platform, outline, checksums
        )
        path = f"{folder}/{layout.MANIFEST}"
        with self._create(draft if self._is_local else path) as file:
            file.write(manifest.seal(contents))
        if not self._is_local:  # An object appears whole by itself.
            self.files.rm_file(draft)
        else:
            self.files.mv(draft, path)
            for directory in (folder, self.root):  # Durable, before an older one is pruned.
                fd = os.open(directory, os.O_RDONLY)
                with contextlib.suppress(OSError):
                    os.fsync(fd)
                os.close(fd)

    @contextlib.contextmanager
    def _create(self, path: str) -> Iterator[BinaryIO]:
        with self.files.open(path, "wb") as file:
            yield file
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())

    def _read(self, name: str) -> Checkpoint:
        folder = f"{self.root}/{name}"
        try:
            text = self.files.cat_file(f"{folder}/{layout.MANIFEST}")
            contents = manifest.unseal(text, _Contents, name)
            snapshot = Snapshot(contents.outline, [s.allocate() for s in contents.outline.specs])
            for file_name, tensors in _by_file(snapshot).items():
                with self.files.open(f"{folder}/{file_name}", "rb") as file:
                    checksum = tensor_file.read_into(file, tensors)
                if checksum != contents.checksums[file_name]:
                    fault = "does not match its checksum" if checksum else "is truncated"
                    raise DamageError(f"{file_name} {fault}")
        except FileNotFoundError as error:
            raise DamageError(f"a file is missing ({error})") from error
        return Checkpoint(contents.progress, contents.signature, contents.platform, snapshot)

    def _prune(self, saved: layout.Position) -> None:
        """Only what lies at or before a checkpoint that is known to be good may go."""
        with contextlib.suppress(Exception):  # The next save will try again.
            kept: set[layout.Position] = set()
            for at, name in self._all():
                if at > saved:
                    continue
                if self._is_finished(name) and (at in kept or len(kept) < KEPT):
                    kept.add(at)
                else:
                    self._remove(f"{self.root}/{name}")

    def _remove(self, folder: str) -> None:
        with contextlib.suppress(Exception):
            # The draft last: without it, what a kill leaves here would look like damage.
            for name in sorted(self._list(folder), key=layout.DRAFT.__eq__):
                self.files.rm(f"{folder}/{name}", recursive=True)
            self.files.rm(folder, recursive=True)


def _by_file(snapshot: Snapshot) -> dict[str, dict[str, Tensor]]:
    files: dict[str, dict[str, Tensor]] = {}
    for number, entry in enumerate(snapshot.outline.entries):
        if entry.owner in snapshot.outline.modules:
            name, key = f"{entry.owner}.safetensors", entry.key
        else:
            name, key = layout.STATE_FILE, f"{entry.owner}.{entry.key}"
        tensors = files.setdefault(name, {})
        tensors[f"{key}#{number}" if key in tensors else key] = snapshot.tensors[entry.tensor]
    return files
