"""What the page can ask for, free of HTTP."""

import secrets
import shutil
import tempfile
import threading
from pathlib import Path

from msgspec.structs import replace

from shoal.api import directory
from shoal.api.directory import Scope
from shoal.cli.ui.views import Query, Views, whole_number
from shoal.client.download import download, zipped
from shoal.client.handle import Handle
from shoal.common.job.status import JobStatus
from shoal.errors import UsageError

_REMEMBERED_JOBS = 32
_SCALE_TIMEOUT = 300.0


class ReplacedError(UsageError):
    """The job that a request means was deleted, and another has its name."""


class Actions:
    def __init__(self, scope: Scope, scratch: Path) -> None:
        self._scope, self._scratch = scope, scratch
        self._recent: dict[tuple[str, str], Views] = {}
        self._remembering = threading.Lock()
        self._archives: dict[str, Path] = {}

    def statuses(self) -> tuple[list[JobStatus], list[str]]:
        """With a warning for each cluster that is out of reach."""
        warnings: list[str] = []
        return directory.statuses(self._scope, warnings.append), warnings

    def jobs(self) -> object:
        statuses, warnings = self.statuses()
        briefs = [
            replace(s, instances=[], step_times=[], events=[], traceback="") for s in statuses
        ]
        return {"jobs": briefs, "warnings": warnings}

    def look(self, name: str, part: str, query: Query) -> object:
        return getattr(self._find(name, query), part)(query)

    def act(self, name: str, verb: str, query: Query) -> object:
        job = self._find(name, query).job
        match verb:
            case "scale":
                job.scale(whole_number(query, "workers"), relative=False, timeout=_SCALE_TIMEOUT)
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

    def _find(self, name: str, query: Query) -> Views:
        """A name can be used again, so it takes the time of its creation to identify a job."""
        key = name, query.get("namespace", "")
        views = self._recent.get(key)
        if views is None or not _is_current(views):
            job = directory.find_listed(*key, self._scope)
            views = Views(job, job.stored_status().created_at)
        with self._remembering:  # For its connections, and for the metrics that it has read.
            self._recent.pop(key, None)
            self._recent[key] = views
            if len(self._recent) > _REMEMBERED_JOBS:
                del self._recent[next(iter(self._recent))]
        if "created_at" in query and _seconds(query["created_at"]) != views.created_at:
            raise ReplacedError(f"job {name} was deleted, and a new job has its name")
        return views


def _is_current(views: Views) -> bool:
    try:
        return views.job.stored_status().created_at == views.created_at
    except UsageError:
        return False


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"created_at must be a number, and is {text!r}") from None
