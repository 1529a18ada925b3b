"""The folder that a script writes to, and the metrics in it."""

import contextlib
import subprocess
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from shoal.job import output
from shoal.job.launch import module_command

_METRICS = "metrics.jsonl"


class _Record(Struct):
    step: int


class Outputs:
    """`torch.save` needs a local path, so a URL is stood in for by a folder that is uploaded."""

    def __init__(self, output_dir: str, local_dir: Path, warn: Callable[[str], None]) -> None:
        self.location = output_dir
        self._local = local_dir
        self._warn = warn
        self._has_warned = False

    @property
    def folder(self) -> Path:
        self._local.mkdir(parents=True, exist_ok=True)
        return self._local

    def log(self, record: dict[str, object]) -> None:
        line = msgspec.json.encode(record) + b"\n"
        try:
            with (self.folder / _METRICS).open("ab") as file:
                file.write(line)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"warning: metrics are not being written: {error}")

    def rewind_metrics(self, step: int) -> None:
        """Steps from `step` on are about to be done again, and will be logged again."""
        path = self._local / _METRICS
        with contextlib.suppress(OSError):
            if output.is_url(self.location) and not path.exists():
                filesystem, root = output.open_filesystem(self.location)
                (self.folder / _METRICS).write_bytes(filesystem.cat_file(f"{root}/{_METRICS}"))
            with path.open("r+b") as file:
                kept = 0
                with contextlib.suppress(msgspec.DecodeError):  # A line that a kill cut short.
                    for line in file:
                        if msgspec.json.decode(line, type=_Record).step >= step:
                            break
                        kept += len(line)
                file.truncate(kept)

    def upload(self) -> bool:
        """Whether the script's files are now where they belong."""
        if not output.is_url(self.location):
            return True
        command = module_command("shoal.job.upload", str(self._local), self.location)
        return subprocess.run(command).returncode == 0
