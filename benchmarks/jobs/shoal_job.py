"""Shoal, driven through its command line as a user would."""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import processes
from benchmarks.jobs.base import ElasticJob
from benchmarks.plan import Plan

NAME = "bench"


def shoal(home: Path, *arguments: str, env: dict[str, str] | None = None) -> str:
    command = [sys.executable, "-m", "shoal", *arguments]
    return processes.run(command, {"SHOAL_HOME": str(home), **(env or {})})


class ShoalJob(ElasticJob):
    _program = "with_shoal"

    def __init__(
        self, plan: Plan, workers: int = 2, *, gloo: bool = False, warm_start: bool = True
    ) -> None:
        super().__init__(plan, workers)
        self._accepted = False
        self._env: dict[str, str] = {}
        if gloo:
            self._env["SHOAL_TRANSPORT"] = "gloo"
        if not warm_start:
            self._env["SHOAL_WARM_START"] = "0"

    def scale_out(self) -> float:
        return self._scale("scaleout")

    def scale_in(self) -> float:
        return self._scale("scalein")

    def signal_newest_worker(self, signum: signal.Signals) -> float:
        agent, asked = self._newest_agent(), time.monotonic()
        agent.send_signal(signum)
        return asked

    def freeze_newest_worker(self) -> float:
        agent = self._newest_agent()
        tree, asked = [agent, *agent.children(recursive=True)], time.monotonic()
        for process in tree:
            process.suspend()
        return asked

    def _newest_agent(self) -> psutil.Process:
        agents = {
            int(instance["name"].rpartition("-")[2]): instance["pid"]
            for instance in self._get()["instances"]
            if instance["role"] == "worker" and instance["status"].upper() == "RUNNING"
        }
        newest = max(agents, default=0)
        if newest == 0:
            raise self._error("has no second worker running")
        return psutil.Process(agents[newest])

    def _start(self) -> None:
        self._shoal(
            "submit",
            *("--name", NAME),
            *("--workers", str(self.workers // self.plan.shards)),
            *("--procs", str(self.plan.shards), "--shards", str(self.plan.shards)),
            *("--output-dir", str(self.folder / "output")),
            "--",
            *processes.program(self._program, self.folder),
        )
        self._accepted = True

    def _stop(self) -> None:
        if self._accepted:
            self._shoal("delete", NAME)

    def _has_failed(self) -> bool:
        return self._get()["status"] in {"FAILED", "SUCCEEDED"}

    def _recent_output(self) -> str:
        return self._shoal("logs", NAME, "--tail", "30")

    def _scale(self, verb: str) -> float:
        timeout = f"{processes.TIMEOUT_SECONDS // 2}s"
        asked = time.monotonic()
        self._shoal(verb, "--name", NAME, "--count", "1", "--timeout", timeout)
        return asked

    def _get(self) -> Any:
        return json.loads(self._shoal("get", NAME, "-o", "json"))

    def _shoal(self, *arguments: str) -> str:
        return shoal(self.folder / "home", *arguments, env=self._env)


class HorovodJob(ShoalJob):
    _program = "with_horovod"
