"""The checkpoints of one output, as files: listing, checking, adding and removing them.

An object store cannot turn a late writer away: a shard, or a replica that was given up for dead,
may put a file in a folder that has been removed. With no draft beside it, that looks like a damaged
checkpoint. So where such a writer may exist only `prune` removes a draft, behind a good checkpoint,
and what is not whole never takes the place of what is.
"""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO

import xxhash

from shoal.common.checkpoint_format import layout, manifest
from shoal.common.checkpoint_format.layout import Entry
from shoal.common.checkpoint_format.manifest import DamageError, Files


class Catalog:
    def __init__(self, files: Any, output_root: str) -> None:
        """`files` is an fsspec file system."""
        self.files, self.root = files, f"{output_root}/{layout.FOLDER}"
        self.is_local = files.protocol[0] == "file"

    def all(self) -> list[Entry]:
        """The greatest first, unfinished ones too."""
        return sorted(filter(None, map(Entry.parse, self.names_in(""))), reverse=True)

    def finished(self) -> list[Entry]:
        return list(filter(self.is_finished, self.all()))

    def is_empty(self) -> bool:
        return not any(map(self.is_finished, self.all()))

    def current(self) -> list[Entry]:
        """The finished ones of the latest timeline. The others are set aside."""
        entries = self.finished()
        return [entry for entry in entries if entry.timeline == entries[0].timeline]

    def is_finished(self, entry: Entry) -> bool:
        """One that has lost its manifest since is finished, and damaged."""
        names = self.names_in(entry.folder)
        return layout.MANIFEST in names or (bool(names) and layout.DRAFT not in names)

    def is_whole(self, entry: Entry) -> bool:
        """It has a manifest, and the files which that names. They are not read."""
        try:
            needed = self.files_of(entry).by_path(entry.folder).keys()
        except DamageError:
            return False
        folders = {path.partition("/")[0] for path in needed}
        return needed <= {f"{each}/{name}" for each in folders for name in self.names_in(each)}

    def names_in(self, folder: str) -> list[str]:
        return list(self.sizes_in(folder))

    def sizes_in(self, folder: str) -> dict[str, int]:
        try:
            found = self.files.ls(f"{self.root}/{folder}".rstrip("/"), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {file["name"].rstrip("/").rpartition("/")[2]: file["size"] for file in found}

    def read_manifest(self, entry: Entry) -> bytes:
        with self.reading(f"{entry.folder}/{layout.MANIFEST}") as file:
            return bytes(file.read())

    def files_of(self, entry: Entry) -> Files:
        return manifest.unseal(self.read_manifest(entry), Files, entry.folder)

    def verify(self, entry: Entry) -> Files:
        """Raises DamageError. Nothing is loaded."""
        files = self.files_of(entry)
        for path, expected in files.by_path(entry.folder).items():
            if self.checksum(path) != expected:
                raise DamageError(f"{path.rpartition('/')[2]} does not match its checksum")
        return files

    def checksum(self, path: str) -> str:
        with self.reading(path) as file:
            return str(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[Any]:
        try:
            with self.files.open(f"{self.root}/{path}", "rb") as file:
                yield file
        except FileNotFoundError as error:
            raise DamageError(f"a file is missing ({error})") from error

    @contextlib.contextmanager
    def writing(self, path: str, *, draft: str = "") -> Iterator[BinaryIO]:
        """With a `draft` to write to first, the file appears whole, as an object does by itself."""
        target = f"{self.root}/{path}"
        written = f"{self.root}/{draft}" if draft and self.is_local else target
        with self.files.open(written, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        if written != target:
            self.files.mv(written, target)
            for folder in (target.rpartition("/")[0], self.root):  # Before an older one is pruned.
                fd = os.open(folder, os.O_RDONLY)
                with contextlib.suppress(OSError):
                    os.fsync(fd)
                os.close(fd)

    @contextlib.contextmanager
    def adding(self, entry: Entry, writers: int = 1) -> Iterator[None]:
        """Round the writing of its files and its `commit`. If that raises, nothing is left but
        the draft that other `writers` need."""
        with self.making_room_if_full():
            try:
                self.files.makedirs(f"{self.root}/{entry.folder}", exist_ok=True)
                self.files.pipe_file(f"{self.root}/{entry.folder}/{layout.DRAFT}", b"")
                yield
            except BaseException:
                self.remove(entry, may_be_written=writers > 1)
                raise

    @contextlib.contextmanager
    def making_room_if_full(self) -> Iterator[None]:
        """For the next attempt. This one still fails."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.remove_unfinished()
            raise

    def commit(self, entry: Entry, sealed: bytes) -> None:
        draft = f"{entry.folder}/{layout.DRAFT}"
        if layout.DRAFT not in self.names_in(entry.folder):
            raise FileNotFoundError(f"{entry.folder} was removed while it was being written")
        with self.writing(f"{entry.folder}/{layout.MANIFEST}", draft=draft) as file:
            file.write(sealed)
        if not self.is_local:
            self.files.rm_file(f"{self.root}/{draft}")

    def begin_timeline(self, start: Entry) -> None:
        """With a copy, which no late writer of the old timeline will prune."""
        files = self.verify(start)
        copy = Entry.new(self.all()[0].timeline + 1, start.position)
        with self.adding(copy):
            for name in files.checksums:
                with (
                    self.reading(f"{start.folder}/{name}") as source,
                    self.writing(f"{copy.folder}/{name}") as target,
                ):
                    shutil.copyfileobj(source, target, 8 << 20)
            self.commit(copy, self.read_manifest(start))

    def prune(self, saved: Entry, keep: int) -> None:
        """Only what lies at or before a checkpoint that is known to be good may go."""
        earlier = [entry for entry in self.all() if entry.timeline == saved.timeline]
        earlier = [entry for entry in earlier if entry.position <= saved.position]
        whole = set(filter(self.is_whole, earlier))
        positions = sorted({entry.position for entry in whole if not entry.name}, reverse=True)
        oldest_kept = positions[keep - 1] if len(positions) >= keep else (-1, -1)
        newest_of = {e.name: e for e in sorted(whole, key=lambda e: (e.position, e == saved))}
        for entry in earlier:
            if entry.name:
                newest = newest_of.get(entry.name, entry)
                is_replaced = entry != newest and entry.position <= newest.position
            else:
                is_replaced = entry.position < oldest_kept
            if is_replaced or not (entry in whole or self.is_finished(entry)):
                self.remove(entry)
        self._prune_frozen()

    def remove_unfinished(self) -> None:
        """For want of room. A writer that was killed leaves one, and `prune` needs a success."""
        for entry in self.all():
            if not self.is_finished(entry):
                self.remove(entry, may_be_written=True)

    def remove(self, entry: Entry, *, may_be_written: bool = False) -> None:
        with contextlib.suppress(Exception):
            # The draft last: without it, what a kill leaves here would look like damage.
            for name in sorted(self.names_in(entry.folder), key=layout.DRAFT.__eq__):
                if name == layout.DRAFT and may_be_written and not self.is_local:
                    return
                self.files.rm(f"{self.root}/{entry.folder}/{name}", recursive=True)
            self.files.rm(f"{self.root}/{entry.folder}", recursive=True)

    def _prune_frozen(self) -> None:
        """A writer's draft comes before its frozen files, and has no manifest to read yet. So with
        those files listed first, this raises before it could remove one that is about to count."""
        unused = {f"{layout.FROZEN}/{name}" for name in self.names_in(layout.FROZEN)}
        for entry in self.all() if unused else ():
            unused -= self.files_of(entry).by_path(entry.folder).keys()
            if not unused:
                return
        for path in unused:
            self.files.rm_file(f"{self.root}/{path}")
