"""A user's folder on the test bed, and the jobs that are started from it."""

import json
import os
import subprocess

from shoal.client.job import Job
from shoal.job.store import JobFolder
from tests.harness import PATIENCE, Trial, wait_until

LIVENESS = "--liveness-timeout=5s"


class RemoteTrial(Trial):
    """Seen through the job's files alone: this process has no route to the test bed."""

    def status(self):
        return self.job.stored_status()

    def log(self):
        return f"{super().log()}\n{self.job.folder.daemon_log.read_text()}"

    def instance(self, suffix):
        return next(i for i in self.status().instances if i.name.endswith(suffix))


class Node:
    """A command in the foreground of a host."""

    def __init__(self, command, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output() or self.process.poll() is not None, repr(text))
        assert text in self.output()

    def wait(self, expected=0):
        assert self.process.wait(PATIENCE) == expected, self.output()
        return self.output()


class Site:
    def __init__(self, bed, name):
        self.bed, self.name = bed, name
        self.folder = bed.users_folder(bed.folder / name)
        self.env = {"SHOAL_HOME": self.folder / "home", "SCRATCH": self.folder}
        self._nodes = 0

    def plan(self, *acts):
        for act in acts:
            if act["do"] == "gate":
                os.mkfifo(self.folder / f"gate-{act['name']}")
        self.env["ACTS"] = json.dumps(acts)

    def share_nothing(self):
        """Give each host a SHOAL_HOME of its own."""
        self.env |= {"SHOAL_HOME": self.bed.private / self.name, "SHOAL_TOKEN": "x" * 32}

    def write(self, name, text, mode=0o644):
        draft = self.folder / f"{name}.draft"
        draft.write_text(text)
        draft.chmod(mode)
        return draft.replace(self.folder / name)

    def run(self, *command, host=None, status=0, env=None):
        options = {"cwd": self.folder, "env": self.env | (env or {})}
        result = (host or self.bed.ctl).run(*command, **options)
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def shoal(self, *arguments, **options):
        return self.run("shoal", *arguments, **options)

    def start(self, host, *command, env=None):
        self._nodes += 1
        whole = host.command(*command, cwd=self.folder, env=self.env | (env or {}))
        return Node(whole, self.folder / f"node-{self._nodes}.log")

    def submit(self, *arguments):
        self.shoal("submit", "--name", "job", LIVENESS, *arguments)
        return self.trial()

    def trial(self, host=None):
        """The one job here, as `host` sees it."""
        home = self.env["SHOAL_HOME"]
        if home.is_relative_to(self.bed.private):
            home = (host or self.bed.ctl).disk / self.name
        (path,) = wait_until(lambda: list(home.glob("jobs/[!.]*")), "a job")
        return RemoteTrial(Job(JobFolder(path)), self.folder)

    def wait_until_idle(self):
        wait_until(lambda: not self.bed.processes(), "the job's processes to end")
