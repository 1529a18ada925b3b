"""s3fs, for credentials that may only get, put, list and delete below one prefix."""

import contextlib
import functools
from typing import Any


def within_a_prefix(filesystem: Any) -> Any:
    return _subclass(filesystem.__class__)(**filesystem.storage_options)


@functools.cache
def _subclass(s3: Any) -> Any:
    class WithinAPrefix(s3):  # type: ignore[misc]
        _tried: frozenset[str] = frozenset()

        def makedirs(self, path: str, exist_ok: bool = False) -> None:
            """S3 has no folders, so s3fs makes the bucket unless it can see it. Such credentials
            can do neither. If the bucket is really missing, the write will say so."""
            if (bucket := self.split_path(path)[0]) not in self._tried:
                with contextlib.suppress(OSError):
                    super().makedirs(path, exist_ok=True)
                self._tried |= {bucket}

        def rm(self, path: str, recursive: bool = False) -> None:
            """Some servers take a request to delete several objects for one on the bucket."""
            for name in self.find(path) if recursive else [path]:
                self.rm_file(name)

    return WithinAPrefix
