"""An ElasticJob. Its status is in the resource; its files, and the say on resizing, are with its
launcher pod, which is reached through the API server."""

import base64
import errno
import functools
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from msgspec.structs import replace

from shoal.client.progress import say
from shoal.client.request.resolve import to_spec
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import Abort, GetStacks, Reply, Resume, Scale
from shoal.common.job import log, output, payload
from shoal.common.job.history import HISTORY_FILE, History, read_history
from shoal.common.job.lines import Follower
from shoal.common.job.output import SCHEME
from shoal.common.job.spec import check_size
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobRecord
from shoal.common.metrics import writer
from shoal.errors import ShoalError
from shoal.kubernetes import names
from shoal.kubernetes.api import ApiError
from shoal.kubernetes.client.resource import ResourceJob
from shoal.kubernetes.elastic_job import ResourceStatus, status_of
from shoal.kubernetes.elastic_options import options_of
from shoal.kubernetes.fileserver.connection import LauncherConnection
from shoal.kubernetes.fileserver.protocol import OUTPUT, PAYLOAD

_PATIENCE = 30.0


class ElasticJob(ResourceJob):
    def stored_status(self) -> JobStatus:
        return status_of(self._resource())

    def scale(self, count: int, *, relative: bool, timeout: float) -> bool:
        self._require_running("scaled")
        if self._has_begun():
            self._ask(Scale(count, relative, timeout), timeout)
            return timeout > 0
        self._change(workers=self._size(count, relative=relative))
        return False

    def request_suspension(self) -> None:
        self._require_running("suspended")
        self._change(suspend=True)

    def _withdraw_suspension(self) -> None:
        self._change(suspend=False)

    def resume(self, workers: int | None = None, go_back: Callable[[], None] | None = None) -> None:
        self._require_resumable()
        if failure := ResourceStatus.of(self._resource()).failure:
            raise ShoalError(f"job {self.name} never started ({failure}); delete it, and submit it")
        size = self._size(workers or 0, relative=not workers)
        if go_back:
            go_back()
        self._change(suspend=False, workers=size)
        self._ask(Resume())

    def record(self) -> tuple[JobRecord, bytes]:
        """The current folder and shell stand in for its image and its Secrets."""
        resource = self._resource()
        options = options_of(resource["metadata"], resource["spec"])
        if options.etjob or payload.MODULE in options.command:
            return super().record()
        spec = to_spec(replace(options, on="local", working_dir=None, output_dir=None))
        return JobRecord.new(spec), b""

    def stacks(self) -> str:
        self._require_running("inspected")
        return self._ask(GetStacks()).text

    def abort(self, reason: str) -> None:
        if self._has_begun():
            self._ask(Abort(reason))
        else:
            self.delete()

    def open_output(self) -> tuple[Any, str]:
        location = self.stored_status().output_dir
        if output.is_url(location) and not location.startswith(f"{SCHEME}://"):
            return output.open_filesystem(location)
        if not self._has_begun():
            raise ShoalError(f"job {self.name} has no output: {self.stored_status().message}")
        return self._fileserver, OUTPUT

    def upload(self, pickled: bytes) -> None:
        """To the launcher, which asks for no worker until it has the whole."""
        size, said = f"{len(pickled) >> 20} MiB", ""
        while (launcher := ResourceStatus.of(resource := self._resource()).launcher) is None or (
            launcher.state != "running"
        ):
            if not (status := status_of(resource)).status.is_active:
                raise ShoalError(f"job {self.name} cannot start: {status.message}")
            # The operator is always a moment behind, which is no news.
            is_news = launcher or time.time() > status.created_at + _PATIENCE
            if is_news and status.message != said:
                say(f"waiting to send {size} to job {self.name}: {(said := status.message)}")
            time.sleep(self.poll_interval)
        say(f"sending {size} to job {self.name}")
        try:
            with self._fileserver.open(PAYLOAD, "wb") as file:
                file.write(pickled)
        except OSError as error:
            if failure := ResourceStatus.of(self._resource()).failure:
                raise ShoalError(f"job {self.name} cannot start: {failure}") from error
            cure = (
                "; give a larger --storage" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            )
            raise ShoalError(f"cannot send {size} to job {self.name}: {error}{cure}") from error

    def metrics(self) -> Follower:
        return Follower(lambda: self._open(f"{OUTPUT}/{writer.FILE}"))

    def history(self) -> History:
        return read_history(Follower(lambda: self._open(HISTORY_FILE)))

    def _lines(self, instance: str | None) -> log.LogReader:
        def list_files() -> list[str]:
            paths = self._fileserver.ls(log.FOLDER, detail=False) if self._has_begun() else []
            return [path.rpartition("/")[2] for path in paths]

        return log.LogReader(list_files, lambda name: self._open(f"{log.FOLDER}/{name}"), instance)

    def _open(self, path: str) -> BinaryIO:
        if not self._has_begun():
            raise FileNotFoundError
        file: BinaryIO = self._fileserver.open(path)
        return file

    def _has_begun(self) -> bool:
        if ResourceStatus.of(self._first_seen).job is None:
            self._first_seen = self._resource()
        return ResourceStatus.of(self._first_seen).job is not None

    def _size(self, count: int, *, relative: bool) -> int:
        spec = self._resource()["spec"]
        size: int = count + (spec["workers"] if relative else 0)
        check_size(size, spec.get("minWorkers", 1), spec["maxWorkers"])
        return size

    @functools.cached_property
    def _fileserver(self) -> Any:
        from shoal.kubernetes.fileserver.filesystem import (
            LauncherFileSystem,
        )  # fsspec is slow to import.

        return LauncherFileSystem(caller=LauncherConnection(self._connect, 0))

    @functools.cached_property
    def _token(self) -> str:
        secret = self._api.get(names.SECRET, names.fixture_name(self.name))
        if secret is None:
            raise ShoalError(f"job {self.name} has lost its Secret")
        return base64.b64decode(secret["data"][names.TOKEN_KEY]).decode()

    def _connect(self) -> Connection:
        return self._patiently(self._dial)

    def _dial(self) -> Connection:
        token = self._token
        try:
            tunnel = self._api.tunnel(f"{self.name}-launcher", names.FILESERVER_PORT)
            connection = Connection(tunnel, wait_at_most(_PATIENCE))
            connection.introduce(token)
        except (ApiError, OSError) as error:
            if isinstance(error, ApiError) and error.code == 403:
                raise ShoalError("Kubernetes does not let you forward to pods' ports") from error
            pod = ResourceStatus.of(self._resource()).launcher
            reason = (pod and pod.reason) or "it is being replaced"
            raise ConnectionError(f"cannot reach the launcher of {self.name}: {reason}") from error
        return connection

    def _ask(self, request: Scale | Resume | Abort | GetStacks, timeout: float = 0.0) -> Reply:
        """Once only: a change of size must not be made twice."""
        return self._put_to(self._connect(), request, timeout + 3 * _PATIENCE)
