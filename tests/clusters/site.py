"""A user's folder on the test bed, and the jobs that are started from it."""

import json
import os
import subprocess

import msgspec

from shoal.client.folder_job import FolderJob
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder
from tests.harness import PATIENCE, Trial, wait_until

LIVENESS = "--liveness-timeout=5s"


class RemoteJob(FolderJob):
    """This process has no route to the test bed, so it reads files, or asks on the login node."""

    def __init__(self, folder, site):
        super().__init__(folder)
        self._site = site

    def status(self):
        return self.stored_status()

    def stored_status(self):
        if not self.folder.read_record().spec.slurm:
            return super().stored_status()
        term = self.folder.read_term()
        if term.hosts and self.folder.age_of_term(term.number) < 5:
            return self.folder.read_status()
        answer = self._site.shoal("get", self.name, "-o", "json").stdout
        return msgspec.json.decode(answer, type=JobStatus)


class RemoteTrial(Trial):
    def log(self):
        return f"{super().log()}\n{self.job.folder.daemon_log.read_text()}"

    def instance(self, suffix):
        """Once the stored status, which lags a little, has its process."""
        return self.wait_for(
            lambda: [i for i in self.status().instances if i.name.endswith(suffix) and i.pid]
        )[0]


class Node:
    """A command in the foreground of a host."""

    def __init__(self, command, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd="/", stdin=subprocess.DEVNULL, stdout=file, stderr=file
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
        return RemoteTrial(RemoteJob(JobFolder(path), self), self.folder)

    def wait_until_idle(self):
        try:
            wait_until(lambda: not self.bed.processes(), "the job's processes to end")
        except AssertionError as error:
            error.add_note("\n".join(f"{p} {p.cmdline()}" for p in self.bed.processes()))
            raise
