"""Writing the state to an output's checkpoints, and reading it back."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from shoal.common.checkpoint_format import layout, manifest
from shoal.common.checkpoint_format.catalog import Catalog
from shoal.common.checkpoint_format.layout import Entry
from shoal.common.checkpoint_format.manifest import DamageError, Files, FrozenFile
from shoal.common.job import output
from shoal.distributed.shard_group import ShardGroup
from shoal.errors import ShoalError
from shoal.training.checkpoint import parts, tensor_file
from shoal.training.checkpoint.parts import Part
from shoal.training.checkpoint.retries import retrying
from shoal.training.state.progress import Progress, Signature
from shoal.training.state.snapshot import Outline, Snapshot

_WORTH_SHARING = 1 << 16
"""Bytes of a module's frozen weights."""

T = TypeVar("T")

_Tensors = dict[str, Tensor]


@dataclass
class Checkpoint:
    progress: Progress
    signature: Signature
    platform: str
    snapshot: Snapshot
    name: str = ""
    frozen: Collection[tuple[str, str]] = ()
    """The owners and keys of weights that later checkpoints are likely to have too."""

    @property
    def position(self) -> layout.Position:
        return self.progress.step, self.progress.call


class _Contents(Files, kw_only=True):
    progress: Progress
    signature: Signature
    platform: str
    outline: Outline


class CheckpointStore:
    """The processes of a replica save and load together, each its own rows."""

    def __init__(self, output_dir: str, shards: ShardGroup | None = None) -> None:
        """`shards` must serve nothing else, since a save may run beside a step."""
        self.shards = shards or ShardGroup()
        self.location = f"{output_dir}/{layout.FOLDER}"
        self._output_dir = output_dir
        self.keep = 3
        self._verified: set[str] = set()
        """The checksums of frozen files that this process has written or read."""
        if output.is_url(output_dir):  # Any replica may come to lead, so each must have the means.
            self.catalog  # noqa: B018

    @functools.cached_property
    def catalog(self) -> Catalog:
        """Importing fsspec would hold up every newcomer, and most never save."""
        return Catalog(*output.open_filesystem(self._output_dir))

    def save(self, checkpoint: Checkpoint) -> None:
        """Either adds a whole checkpoint, or raises and leaves the earlier ones as they were."""
        shards, is_first = self.shards, self.shards.rank == 0
        entry = Entry.new(checkpoint.progress.timeline, checkpoint.position, checkpoint.name)
        entry = shards.first("saving", entry, Entry)
        with contextlib.ExitStack() as adding:

            def begin() -> None:
                if is_first:
                    adding.enter_context(self.catalog.adding(entry, shards.size))
                else:  # The first hears of this one's error only as text.
                    adding.enter_context(self.catalog.making_room_if_full())

            def commit() -> None:
                if is_first:
                    self.catalog.commit(entry, manifest.seal(_describe(checkpoint, written)))

            shards.all_or_none(begin, Exception)
            own = shards.all_or_none(lambda: self._write(entry, checkpoint), Exception)
            written = shards.gather(f"saving {parts.digest(checkpoint.snapshot)}", own, Files)
            shards.all_or_none(commit, Exception)
        if is_first:
            with contextlib.suppress(Exception):  # The next save will try again.
                self.catalog.prune(entry, self.keep)

    def load_newest(self, warn: Callable[[str], None], only: str = "") -> Checkpoint | None:
        """The furthest whole checkpoint. Damaged ones are passed over, but never all of them.
        `only` is the folder of the one that will do."""
        damage = []
        try:
            entries = self._retrying(self.catalog.finished if only else self.catalog.current)
            entries = self.shards.first("loading", entries, list[Entry])
            for entry in (entry for entry in entries if only in ("", entry.folder)):
                try:
                    read = functools.partial(self._retrying, functools.partial(self._read, entry))
                    return self.shards.all_or_none(read, DamageError)
                except DamageError as error:
                    damage.append(f"checkpoint {entry.folder} is damaged: {error}")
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
            return self._retrying(self.catalog.is_empty)
        return False

    def holds(self, position: layout.Position, timeline: int = 0) -> bool:
        """A draft does not count: its writer may be dead."""
        with contextlib.suppress(Exception):  # `save` will name the cause.
            return any(entry[:2] == (timeline, position) for entry in self.catalog.finished())
        return False

    def _retrying(self, work: Callable[[], T]) -> T:
        return retrying(work, is_local=self.catalog.is_local)

    def _write(self, entry: Entry, checkpoint: Checkpoint) -> Files:
        files = Files({})
        for name, tensors in parts.to_write(checkpoint.snapshot, self.shards).items():
            owner = name.partition(".")[0]
            frozen = {k: t for k, t in tensors.items() if (owner, k) in checkpoint.frozen}
            if sum(tensor.nbytes for tensor in frozen.values()) >= _WORTH_SHARING:
                files.frozen[name] = FrozenFile(self._share(entry, frozen), list(frozen))
                tensors = {k: t for k, t in tensors.items() if k not in frozen}
            with self.catalog.writing(f"{entry.folder}/{name}") as file:
                files.checksums[name] = tensor_file.write(file, tensors)
        return files

    def _share(self, entry: Entry, tensors: _Tensors) -> str:
        """Their values name their file, so weights that turn out to have changed get another."""
        checksum = tensor_file.write(None, tensors)
        path = layout.frozen_file(checksum)
        is_there = path.rpartition("/")[2] in self.catalog.names_in(layout.FROZEN)
        if not (
            is_there and (checksum in self._verified or self.catalog.checksum(path) == checksum)
        ):
            self.catalog.files.makedirs(f"{self.catalog.root}/{layout.FROZEN}", exist_ok=True)
            with self.catalog.writing(path, draft=f"{entry.folder}/{secrets.token_hex(4)}") as file:
                tensor_file.write(file, tensors)
        self._verified.add(checksum)
        return checksum

    def _read(self, entry: Entry) -> Checkpoint:
        contents = manifest.unseal(self.catalog.read_manifest(entry), _Contents, entry.folder)
        snapshot = parts.make_room(contents.outline, self.shards)
        for name, part in parts.to_read(snapshot, contents.shards, self.shards).items():
            if frozen := contents.frozen.get(name):
                shared = Part({key: part.tensors.pop(key) for key in frozen.keys}, part.margins)
                self._fill(layout.frozen_file(frozen.checksum), shared, frozen.checksum)
                self._verified.add(frozen.checksum)
            self._fill(f"{entry.folder}/{name}", part, contents.checksums[name])
        contents.progress.timeline = entry.timeline
        return Checkpoint(contents.progress, contents.signature, contents.platform, snapshot)

    def _fill(self, path: str, part: Part, expected: str) -> None:
        with self.catalog.reading(path) as file:
            checksum = tensor_file.read_into(file, *part)
        if checksum != expected:
            fault = "does not match its checksum" if checksum else "is truncated"
            raise DamageError(f"{path.rpartition('/')[2]} {fault}")


def _describe(checkpoint: Checkpoint, written: list[Files]) -> _Contents:
    return _Contents(
        {name: checksum for files in written for name, checksum in files.checksums.items()},
        {name: frozen for files in written for name, frozen in files.frozen.items()},
        len(written),
        progress=checkpoint.progress,
        signature=checkpoint.signature,
        platform=checkpoint.platform,
        outline=checkpoint.snapshot.outline,
    )
