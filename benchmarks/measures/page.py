"""How fast `shoal ui` answers for a long job."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks import processes
from benchmarks.jobs.shoal_job import shoal
from benchmarks.measures.interleave import interleave, milliseconds
from benchmarks.report import Row
from shoal.common.job import history, log
from shoal.common.job.status import Event
from shoal.common.job.store import JobFolder

STEPS = 1_000_000


def measure(repeats: int) -> Iterator[Row]:
    """`shoal ui` with a million steps and 1 GiB of log."""
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        home = Path(scratch)
        for name in ("short", "long"):
            shoal(home, "run", "--name", name, "--", "echo", "the first Needle")
        folder = JobFolder(home / "jobs/long")
        _lengthen(folder)
        with _served(home) as link:
            trials = [
                partial(_open_the_page, link, "long"),
                partial(_open_the_page, link, "short"),
                partial(_search, link),
                partial(processes.run, ["grep", "-ri", "needle", str(folder.log)]),
            ]
            long, short, search, grep = interleave(
                [partial(milliseconds, trial) for trial in trials], repeats
            )
    yield Row("`shoal ui`, a million steps and 1 GiB of log", "ms", long, "an empty job", short)
    yield Row("`shoal ui`, a search of that whole log", "ms", search, "`grep -i`", grep)


def _lengthen(folder: JobFolder) -> None:
    recorder = history.Recorder(folder.path)
    for step in range(STEPS):
        recorder.add(history.Sample(step, step, 1 / (step + 1), 100.0, 2))
        if step % 1000 == 0:
            recorder.add(Event(step, "worker-2 joined", 0.01, "join"))
    lines = [log.Line("worker-0", "out", f"step {step}: loss 0.123") for step in range(STEPS)]
    while sum(path.stat().st_size for path in folder.log.iterdir()) < 1 << 30:
        log.append(folder.log, lines)


@contextmanager
def _served(home: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "shoal", "ui", "--port=0"]
    env = processes.environment({"SHOAL_HOME": str(home)})
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def _open_the_page(link: str, job: str) -> None:
    for part in ("status", "history", "logs"):
        _get(link, f"{job}/{part}")


def _search(link: str) -> None:
    found = {"earlier": ""}
    while found["earlier"] is not None:
        found = _get(link, f"long/logs?text=needle&before={found['earlier']}")
    if not found["lines"]:
        raise processes.BenchmarkError("the search missed the log's first line")


def _get(link: str, path: str) -> Any:
    url = urlsplit(link)
    token = url.fragment.removeprefix("token=")
    with closing(HTTPConnection(url.netloc)) as connection:
        connection.request("GET", f"/api/jobs/{path}", headers={"Authorization": f"Bearer {token}"})
        if (response := connection.getresponse()).status != 200:
            raise processes.BenchmarkError(f"{path}: {response.read().decode()}")
        return json.load(response)
