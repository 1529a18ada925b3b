"""What the page can ask for, free of HTTP."""

import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from shoal.api import directory
from shoal.api.directory import Scope
from shoal.client.download import download, zipped
from shoal.client.handle import Handle
from shoal.common.job.status import JobStatus
from shoal.errors import UsageError

_LINES = 200
_LONGEST_LINE = 2000
_SCALE_TIMEOUT = 300.0


class Actions:
    def __init__(self, scope: Scope, scratch: Path) -> None:
        self._scope, self._scratch = scope, scratch
        self._handles: dict[tuple[str, str], Handle] = {}
        self._archives: dict[str, Path] = {}

    def statuses(self) -> tuple[list[JobStatus], list[str]]:
        """With a warning for each cluster that is out of reach."""
        warnings: list[str] = []
        return directory.statuses(self._scope, warnings.append), warnings

    def jobs(self) -> object:
        statuses, warnings = self.statuses()
        briefs = [replace(status, instances=[], events=[], traceback="") for status in statuses]
        return {"jobs": briefs, "warnings": warnings}

    def look(self, name: str, part: str, query: Mapping[str, str]) -> object:
        job = self._find(name, query)
        if part == "status":
            return job.status()
        if part == "history":
            return job.history()
        file, _, offset = query.get("before", "").partition(":")
        before = (int(file), int(offset)) if file.isdecimal() and offset.isdecimal() else None
        found = job.log().search(query.get("text", ""), _LINES, before)
        return {
            "lines": [line._replace(text=line.text[:_LONGEST_LINE]) for line in found.lines],
            "earlier": found.earlier and "{}:{}".format(*found.earlier),
        }

    def act(self, name: str, verb: str, query: Mapping[str, str]) -> object:
        job = self._find(name, query)
        match verb:
            case "scale":
                if not (workers := query.get("workers", "")).isdecimal() or len(workers) > 9:
                    raise UsageError(f"{workers!r} is not a number of workers")
                job.scale(int(workers), relative=False, timeout=_SCALE_TIMEOUT)
            case "suspend":
                job.request_suspension()
            case "resume":
                job.resume()
            case "delete":
                job.delete()
            case "download":
                return {"ticket": self._prepare(job)}
        return {}

    def redeem(self, ticket: str) -> Path | None:
        """A browser's own download cannot carry the token, so it shows a one-time ticket."""
        return self._archives.pop(ticket, None)

    def _prepare(self, job: Handle) -> str:
        ticket, scratch = secrets.token_hex(16), Path(tempfile.mkdtemp(dir=self._scratch))
        folder = download(job, scratch, lambda _: None)
        self._archives[ticket] = zipped(folder, scratch, job.name)
        shutil.rmtree(folder)
        return ticket

    def _find(self, name: str, query: Mapping[str, str]) -> Handle:
        """A handle on a cluster keeps its connections, and is for one job of that name only."""
        key = name, query.get("namespace", "")
        try:
            self._handles[key].stored_status()
        except (KeyError, UsageError):
            self._handles[key] = directory.find_listed(*key, self._scope)
        return self._handles[key]
