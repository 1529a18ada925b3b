"""Writes the metrics of leaders that cannot reach the job's output folder themselves."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from shoal.common.control.messages import Metrics, Rewind
from shoal.common.job import output
from shoal.common.job.store import JobFolder
from shoal.common.metrics.writer import FILES, MetricsWriter

_UPLOAD_EVERY = 60.0


class MetricsRelay:
    """In a thread, since an object store may take any time to answer."""

    def __init__(self, folder: JobFolder, output_dir: str) -> None:
        self._folder = folder.local_side_of(output_dir)
        is_elsewhere = output.is_url(output_dir) and not output_dir.startswith(
            f"{output.SCHEME}://"
        )
        self._url = output_dir if is_elsewhere else None
        self._writer, self._thread = MetricsWriter(self._folder, self._url), ThreadPoolExecutor(1)
        self._backlog: deque[Metrics | Rewind] = deque()
        self._uploaded_at = time.monotonic()

    def take(self, entry: Metrics | Rewind) -> None:
        self._backlog.append(entry)
        if is_due := time.monotonic() - self._uploaded_at > _UPLOAD_EVERY:
            self._uploaded_at = time.monotonic()
        self._thread.submit(self._flush, upload=is_due)

    def close(self) -> str:
        """Returns why some metrics are not in the output, if any are not."""
        error = self._thread.submit(self._flush, upload=True).exception()
        return str(error) if error else ""

    def _flush(self, *, upload: bool) -> None:
        """What fails is tried again the next time."""
        while self._backlog:
            self._writer.take(self._backlog[0])
            self._backlog.popleft()
        if upload and self._url and (self._folder / FILES[0]).exists():
            filesystem, root = output.open_filesystem(self._url)
            for name in FILES:
                filesystem.put_file(str(self._folder / name), f"{root}/{name}")
