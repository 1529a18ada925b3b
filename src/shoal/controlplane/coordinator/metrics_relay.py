"""Writes the metrics of leaders that cannot reach the job's output folder themselves."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from shoal.common.control.messages import Metrics, Rewind
from shoal.common.job import output
from shoal.common.job.output import SCHEME
from shoal.common.job.store import JobFolder
from shoal.common.metrics.writer import FILES, MetricsWriter

_UPLOAD_EVERY = 60.0


class MetricsRelay:
    """In a thread, since an object store may take any time to answer."""

    def __init__(self, folder: JobFolder, output_dir: str) -> None:
        self._folder = folder.local_side_of(output_dir)
        is_elsewhere = output.is_url(output_dir) and not output_dir.startswith(f"{SCHEME}://")
        self._url = output_dir if is_elsewhere else None
        self._metrics_writer, self._thread = (
            MetricsWriter(self._folder, self._url),
            ThreadPoolExecutor(1),
        )
        self._uploaded_at = time.monotonic()

    def take(self, entry: Metrics | Rewind) -> None:
        self._thread.submit(self._metrics_writer.take, entry)
        if time.monotonic() - self._uploaded_at > _UPLOAD_EVERY:
            self._uploaded_at = time.monotonic()
            self._thread.submit(self._upload)

    def close(self) -> None:
        self._thread.submit(self._upload).result()

    def _upload(self) -> None:
        for name in FILES if self._url and (self._folder / FILES[0]).exists() else ():
            with contextlib.suppress(Exception):  # A leader's checkpoint will say what is wrong.
                filesystem, root = output.open_filesystem(self._url or "")
                filesystem.put_file(str(self._folder / name), f"{root}/{name}")
