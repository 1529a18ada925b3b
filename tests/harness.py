"""Real jobs in a private SHOAL_HOME, and what they leave to inspect."""

import asyncio
import contextlib
import itertools
import json
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryFile
from unittest import mock

import psutil
import pytest

from shoal.client import submission
from shoal.common.job import processes
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.common.spawn import client
from shoal.common.spawn.client import Spawner
from shoal.common.spawn.protocol import SPAWNER_VARIABLE, Ended
from shoal.errors import ShoalError
from tests import forks
from tests.template import LEND_THE_SPAWNER, WHOLE_EXITS

PROGRAMS = Path(__file__).parent / "programs"
ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PATIENCE = int(os.environ.get("SHOAL_TEST_PATIENCE", "150"))


def wait_until(condition, what="a condition", rest=0.04):
    deadline = time.monotonic() + PATIENCE
    while True:
        began = time.monotonic()
        if found := condition():
            return found
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A condition that starts a process must leave the cores to the job that it waits for.
        time.sleep(max(rest, min(time.monotonic() - began, 0.5)))


@contextlib.contextmanager
def running(command, **options):
    """The process is killed at the end of the block."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def environment_of_jobs():
    """A warm process serves only jobs whose Python settings are its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONUNBUFFERED", "1")
        patch.setenv("PYTHONPATH", str(PROGRAMS), prepend=os.pathsep)
        yield patch


def start_template(module):
    """With `module` in place of Shoal's own template."""

    def command(_module, *arguments):
        return [sys.executable, "-P", module.__file__, *arguments]

    with mock.patch.object(client, "module_command", command):
        return client.Template.start(())


def shoal(*arguments, **options):
    command = forks.command("shoal", *map(str, arguments))
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def python(program, *arguments):
    return [sys.executable, str(PROGRAMS / program), *map(str, arguments)]


class WarmPython:
    """Runs scripts that have no launcher, each forked from one process that has imported torch."""

    def __init__(self, template):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            asyncio.run(template.clone(LEND_THE_SPAWNER, {}, theirs.fileno()))
            os.environ[SPAWNER_VARIABLE] = str(socket.recv_fds(ours, 1, 1)[1][0])
        self._spawner = Spawner((), "/")
        self.close = self._spawner.close

    def run(self, command, *envs):
        """One process for each of `envs`, side by side."""
        self._spawner._cwd, statuses, envs = str(Path.cwd()), {}, envs or [{}]
        with contextlib.ExitStack() as stack:
            files = [[stack.enter_context(TemporaryFile("w+")) for _ in "oe"] for _ in envs]
            for key, env in enumerate(envs):
                outputs = [file.fileno() for file in files[key]]
                whole = os.environ | {WHOLE_EXITS: "1"} | env
                self._spawner.spawn(key, tuple(map(str, command)), whole, outputs)
            while len(statuses) < len(envs):
                if isinstance(news := self._spawner.receive(), Ended):
                    statuses[news.key] = news.code
            texts = [[file.seek(0) or file.read() for file in pair] for pair in files]
        return [CompletedProcess(command, statuses[key], *pair) for key, pair in enumerate(texts)]


class Trial:
    """One job, with the trace that its program keeps."""

    def __init__(self, job, scratch):
        self.job, self.name, self.scratch = job, job.name, scratch

    def status(self):
        return self.job.status()

    def wait(self, expected=State.SUCCEEDED):
        self._wait_for_the_coordinator(deadline := time.monotonic() + PATIENCE)
        try:
            status = self.job.wait(deadline - time.monotonic())
        except ShoalError as error:
            error.add_note(f"{self.status().instances}\n{self.log()[-3000:]}")
            raise
        assert status.status is expected, self.log()
        complaints = self.job.folder.daemon_log.read_text()
        assert not complaints, complaints
        return status

    def _wait_for_the_coordinator(self, deadline):
        """That costs nothing, unlike asking for the status. It may stand by after the job."""
        term = self.job.folder.read_term()
        if not (term and term.hosts and (holder := term.holder) and processes.find(holder)):
            return
        with contextlib.suppress(ProcessLookupError), os.fdopen(os.pidfd_open(holder.pid)) as end:
            while not select.select([end], [], [], 1)[0] and time.monotonic() < deadline:
                if not self.job.stored_status().status.is_active:
                    return

    def wait_for(self, condition, what="a condition"):
        def check():
            active = self.job.stored_status().status.is_active
            found = condition()
            assert found or active, f"the job ended before {what}:\n{self.log()}"
            return found

        try:
            return wait_until(check, what)
        except AssertionError as error:
            error.add_note(self.log()[-3000:])
            raise

    def wait_for_event(self, text):
        self.wait_for(lambda: text in self.events(), repr(text))

    def wait_for_act(self, kind):
        return self.wait_for(lambda: self.trace("act", do=kind), f"the act {kind!r}")[0]

    def open_gate(self, name):
        def try_to_open():
            with contextlib.suppress(OSError):  # Nobody waits there yet.
                os.close(os.open(self.scratch / f"gate-{name}", os.O_WRONLY | os.O_NONBLOCK))
                return True
            return False

        wait_until(try_to_open, f"a replica at the gate {name!r}")

    def log(self):
        return "\n".join(f"[{line.instance}] {line.text}" for line in self.job.log().read())

    def events(self):
        return "\n".join(event.message for event in self.status().events)

    def trace(self, event, **matching):
        path = self.scratch / "trace"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted = {"event": event, **matching}.items()
        return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]

    def result(self):
        """The hash that the leader ended with, once the job has succeeded."""
        self.wait()
        return self.trace("finish", leader=True)[-1]["hash"]

    def sizes(self):
        """The sizes that the job went through."""
        by_step = {entry["step"]: entry["size"] for entry in self.trace("step")}
        return [size for size, _ in itertools.groupby(size for _, size in sorted(by_step.items()))]

    def transports(self):
        """Those that really brought gradients."""
        return {name for entry in self.trace("step") for name in entry["transports"]}

    def pids(self, worker):
        return {entry["pid"] for entry in self.trace("start", worker=worker)}


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    def start(self, command, acts=(), env=None, **options):
        name = f"job-{next(self._numbers)}"
        scratch = self.folder / name
        scratch.mkdir()
        for act in acts:
            if act["do"] == "gate":
                os.mkfifo(scratch / f"gate-{act['name']}")
        env = {"ACTS": json.dumps(list(acts)), "SCRATCH": str(scratch), **(env or {})}
        # A busy test machine must not pass for a frozen worker.
        options = {"liveness_timeout": 60.0, "gpus": int(ON_GPU), **options}
        spec = JobSpec(
            name=name, command=tuple(command), working_dir=str(self.folder), env=env, **options
        )
        return Trial(submission.submit_here(spec), scratch)

    def script(self, text, name="train.py"):
        path = self.folder / name
        path.write_text(text)
        return [sys.executable, str(path)]

    def processes(self):
        """All that this lab's jobs started, however they detached themselves."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                home = process.environ().get("SHOAL_HOME", "")
                ours = any(Path(p).is_relative_to(self.folder) for p in (process.cwd(), home))
                if ours and process.pid != os.getpid():
                    found.append(process)
        return found


ON_GPU = os.environ.get("SHOAL_TEST_GPU") == "1"
"""Runs the jobs with --gpus 1. CUDA_VISIBLE_DEVICES must then name five devices."""


def transport_for(env):
    return "nccl" if ON_GPU else env.get("SHOAL_TRANSPORT", "shm")
