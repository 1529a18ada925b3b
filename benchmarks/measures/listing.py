"""How fast the command line answers a user with a long history."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import processes
from benchmarks.jobs.shoal_job import shoal
from benchmarks.measures.interleave import interleave, milliseconds
from benchmarks.report import Row, at_most

JOBS = 1000


def measure(repeats: int) -> Iterator[Row]:
    """`shoal list` with 1,000 ended jobs."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        home = Path(folder) / "home"
        _create_ended_jobs(home, output=Path(folder) / "output")
        list_jobs = partial(shoal, home, "list")
        import_torch = partial(processes.run, [sys.executable, "-c", "import torch"])
        # Each runs once untimed, to fill the file cache.
        import_torch()
        listed = len(set(re.findall(r"ended-\d+", list_jobs())))
        if listed != JOBS:
            raise processes.BenchmarkError(f"`shoal list` showed {listed} of {JOBS} jobs")
        trials = [partial(milliseconds, action) for action in (list_jobs, import_torch)]
        listing, importing = interleave(trials, repeats)
    label = f"`shoal list` with {JOBS:,} ended jobs"
    yield Row(label, "ms", listing, "`import torch`", importing, at_most(0.25))


def _create_ended_jobs(home: Path, output: Path) -> None:
    original, *copies = (f"ended-{index:04}" for index in range(JOBS))
    shoal(home, "run", "--name", original, "--output-dir", str(output), "--", "true")
    for name in copies:
        folder = shutil.copytree(home / "jobs" / original, home / "jobs" / name)
        for file in (folder / "job.json", folder / "status.json"):
            file.write_text(file.read_text().replace(original, name))
