"""What the page can read of one job, in parts whose size does not grow with the job."""

import threading
from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

import msgspec

from shoal.client.checkpoints import list_checkpoints
from shoal.client.handle import Handle
from shoal.common.job.log import Cursor
from shoal.common.metrics.curves import Curves
from shoal.errors import ShoalError, UsageError

Query = Mapping[str, str]

_LINES = 200
_LONGEST_LINE = 2000
_MOST_FILES = 1000
_READING_SECONDS = 0.5


class Views:
    """Each public method is a route."""

    def __init__(self, job: Handle, created_at: float) -> None:
        self.job, self.created_at = job, created_at
        self._curves: Curves | None = None
        self._reading = threading.Lock()

    def status(self, _: Query) -> object:
        return self.job.status()

    def history(self, _: Query) -> object:
        return self.job.history()

    def logs(self, query: Query) -> object:
        reader, before = self.job.log(), _cursor(query, "before")
        if before and "ahead" in query:
            before = reader.skip(before, min(whole_number(query, "ahead"), _LINES))
        limit, longest = (1, None) if "whole" in query else (_LINES, _LONGEST_LINE)
        found = reader.search(query.get("text", ""), limit, before, _cursor(query, "after"))
        return {
            "lines": [line._replace(text=line.text[:longest]) for line in found.lines],
            "cut": [len(line.text) - len(line.text[:longest]) for line in found.lines],
            "ends": list(map(_show, found.ends)),
            "earlier": _show(found.earlier),
            "later": _show(found.later),
            "adjoins": found.adjoins,
        }

    def metrics(self, query: Query) -> object:
        try:
            wanted = msgspec.json.decode(query.get("names", "[]"), type=list[str])
        except msgspec.DecodeError as error:
            raise UsageError(f"names is not a JSON list of strings: {error}") from error
        with self._reading:
            self._curves = self._curves or Curves(self.job.metrics())
            is_complete = self._curves.catch_up(_READING_SECONDS)
            known = self._curves.by_name
            return {
                "latest": {name: curve.latest for name, curve in known.items()},
                "curves": {name: known[name].points() for name in wanted if name in known},
                "is_complete": is_complete,
            }

    def checkpoints(self, _: Query) -> object:
        return list_checkpoints(self.job)

    def files(self, query: Query) -> object:
        path = PurePosixPath(query.get("path", ""))
        if path.is_absolute() or ".." in path.parts or "\0" in str(path):
            raise UsageError(f"{str(path)!r} is not within the output folder")
        filesystem, root = self.job.open_output()
        folder = "/".join((root, *path.parts))
        try:
            found = filesystem.ls(folder, detail=True)
        except FileNotFoundError:
            found = []
        except Exception as error:  # Each file system has errors of its own.
            raise ShoalError(f"cannot list the output folder: {error}") from error
        # An object store may list a folder's own marker.
        files = [_describe(each) for each in found if each["name"].rstrip("/") != folder]
        files = [file for file in files if not file["name"].startswith(".")]
        files.sort(key=lambda file: (not file["is_folder"], file["name"]))
        return {"files": files[:_MOST_FILES], "total": len(files)}


def whole_number(query: Query, name: str) -> int:
    if not (text := query.get(name, "")).isdecimal() or len(text) > 9:
        raise UsageError(f"{name} must be a whole number, and is {text!r}")
    return int(text)


def _cursor(query: Query, name: str) -> Cursor | None:
    if name not in query:
        return None
    file, _, offset = query[name].partition(":")
    return whole_number({name: file}, name), whole_number({name: offset}, name)


def _show(cursor: Cursor | None) -> str | None:
    return cursor and "{}:{}".format(*cursor)


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    modified = entry.get("mtime") or entry.get("LastModified")
    return {
        "name": PurePosixPath(entry["name"]).name,
        "is_folder": entry["type"] == "directory",
        "bytes": entry["size"],
        "modified": modified.timestamp() if isinstance(modified, datetime) else modified,
    }
