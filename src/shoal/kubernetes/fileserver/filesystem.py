"""The asking side, as the fsspec file system of shoal://HOST:PORT/output."""

import io
import os
import secrets
from typing import Any
from urllib.parse import urlsplit

from fsspec import AbstractFileSystem

from shoal.common.job.output import SCHEME
from shoal.kubernetes.fileserver.connection import LauncherConnection, call_at
from shoal.kubernetes.fileserver.protocol import (
    BLOCK,
    Answer,
    FileRequest,
    List,
    Measure,
    Read,
    Remove,
    Write,
)


class LauncherFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = SCHEME
    cachable = False

    def __init__(
        self,
        host: str = "",
        port: int = 0,
        caller: LauncherConnection | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._caller = caller or call_at(host, port)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return (urlsplit(path).path if path.startswith(f"{SCHEME}://") else path).strip("/")

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, object]:
        return {"host": urlsplit(path).hostname, "port": urlsplit(path).port}

    def ask(self, request: FileRequest) -> Answer:
        answer: Answer = self._caller.call(request, Answer)
        if answer.errno:
            raise OSError(answer.errno, os.strerror(answer.errno), request.path)
        return answer

    def free_bytes(self) -> int:
        return self.ask(Measure()).free

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = [
            {"name": e.path, "size": e.size, "type": "directory" if e.is_folder else "file"}
            for e in self.ask(List(self._strip_protocol(path))).entries
        ]
        return entries if detail else [entry["name"] for entry in entries]

    def rm(self, path: str, **_: Any) -> None:
        self.ask(Remove(self._strip_protocol(path)))

    rm_file = rm

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BufferedIOBase:
        if mode == "rb":
            return io.BufferedReader(_Download(self, path), BLOCK // 8)
        return _Upload(self, path)

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        with self._open(self._strip_protocol(path)) as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)


class _Download(io.RawIOBase):
    def __init__(self, fileserver: LauncherFileSystem, path: str) -> None:
        self._fileserver, self._path, self._offset = fileserver, path, 0
        self._size = fileserver.ask(List(path)).entries[0].size

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + {os.SEEK_CUR: self._offset, os.SEEK_END: self._size}.get(whence, 0)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._offset)) <= 0:
            return 0
        data = self._fileserver.ask(Read(self._path, self._offset, size)).data
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class _Upload(io.BufferedIOBase):
    """Only a `with` block that ends well makes the file appear."""

    def __init__(self, fileserver: LauncherFileSystem, path: str) -> None:
        self._fileserver, self._path = fileserver, path
        self._draft, self._offset = secrets.randbits(63), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), BLOCK):
            self._send(bytes(view[start : start + BLOCK]), is_last=False)
        return len(view)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._send(b"", is_last=True)

    def _send(self, data: bytes, *, is_last: bool) -> None:
        self._fileserver.ask(Write(self._path, self._draft, self._offset, data, is_last))
        self._offset += len(data)
