"""The folder that a script writes to, and the metrics in it."""

import subprocess
from collections import deque
from pathlib import Path

import msgspec

from shoal.common.control.messages import Metrics, Rewind
from shoal.common.job import output
from shoal.common.job.launch import module_command
from shoal.common.metrics.writer import MetricsWriter
from shoal.training.replica.link import Link

_KEPT_LINES = 256


class Outputs:
    """`torch.save` needs a local path, so a URL is stood in for by a folder that is uploaded."""

    def __init__(
        self, output_dir: str, local_dir: Path, link: Link, *, writes_metrics: bool
    ) -> None:
        self.location = output_dir
        self._local, self._link = local_dir, link
        url = output_dir if output.is_url(output_dir) else None
        self._take = MetricsWriter(local_dir, url).take if writes_metrics else link.pass_on
        self._unwritten: deque[Metrics] = deque(maxlen=_KEPT_LINES)
        """What this replica logged while another led, in case that one died before it did."""
        self._backlog: deque[Metrics | Rewind] = deque()
        """What could not be written yet."""
        self.trouble = ""

    @property
    def folder(self) -> Path:
        self._local.mkdir(parents=True, exist_ok=True)
        return self._local

    def log(self, record: dict[str, object], *, leads: bool, known_by: str = "") -> None:
        line = msgspec.json.encode(record)
        if leads:
            self.fill_the_gap()
            self._write(Metrics(line, False, known_by))
        else:
            self._unwritten.append(Metrics(line, True, known_by))

    def fill_the_gap(self) -> None:
        """For the leader."""
        while self._unwritten:
            self._write(self._unwritten.popleft())

    def rewind_metrics(self, step: int) -> None:
        self._write(Rewind(step))

    def upload(self) -> bool:
        """Whether the script's files are now where they belong."""
        if not output.is_url(self.location):
            return True
        command = module_command("shoal.common.job.upload", str(self._local), self.location)
        return subprocess.run(command).returncode == 0

    def flush(self) -> None:
        try:
            while self._backlog:
                self._take(self._backlog[0])
                self._backlog.popleft()
        except OSError as error:
            if not self.trouble:
                self._link.note(f"keeping the metrics in memory until they can be written: {error}")
            self.trouble = str(error)
        else:
            self.trouble = ""

    def _write(self, entry: Metrics | Rewind) -> None:
        self._backlog.append(entry)
        self.flush()
