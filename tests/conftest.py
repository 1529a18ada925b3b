import contextlib
import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from shoal.backends.local import TEMPLATE_VARIABLE
from shoal.client.folder_job import FolderJob
from shoal.common.job import launch
from shoal.common.job.store import JobFolder
from shoal.common.spawn import client
from tests import forks
from tests import template as shared_template
from tests.harness import PROGRAMS, Lab, WarmPython, wait_until


def pytest_collection_finish():
    gc.freeze()  # A loop that runs in this process searches the heap when it is left early.


def as_shared_template(_module, *arguments):
    return [sys.executable, "-P", shared_template.__file__, *arguments]


@pytest.fixture
def whole_exits(monkeypatch):
    monkeypatch.setenv(shared_template.WHOLE_EXITS, "1")


@pytest.fixture(scope="session")
def template():
    """Imports torch once for all jobs, which would otherwise take seconds each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONUNBUFFERED", "1")
        patch.setenv("PYTHONPATH", str(PROGRAMS), prepend=os.pathsep)
        with mock.patch.object(client, "module_command", as_shared_template):
            shared = client.Template.start(())
        yield shared
    shared.stop()


@pytest.fixture(scope="session")
def fork_server(template):
    """Its address. It starts after the template, whose environment the jobs have."""
    with forks.serving() as address:
        yield address


@pytest.fixture
def real_starts(lab, monkeypatch):
    monkeypatch.delenv(shared_template.FORKS)


@pytest.fixture
def lab(tmp_path, monkeypatch, template, fork_server):
    monkeypatch.setenv(shared_template.FORKS, fork_server)
    monkeypatch.setattr(launch, "module_command", forks.daemon_command)
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv(TEMPLATE_VARIABLE, template.address)
    monkeypatch.chdir(tmp_path)
    lab = Lab(Path(tmp_path))
    yield lab
    for folder in list(JobFolder.all()):
        FolderJob(folder).delete()
    wait_until(lambda: not lab.processes(), "the jobs' processes to end")


@pytest.fixture(scope="session")
def warm_python(template):
    with contextlib.closing(WarmPython(template)) as python:
        yield python


_calm_runs = {}


@pytest.fixture
def calm(lab):
    """The oracle: the final record of the same command on one undisturbed worker."""

    def run(command):
        if tuple(command) not in _calm_runs:
            trial = lab.start(command)
            trial.wait()
            losses = [entry.get("loss") for entry in trial.trace("step")]
            _calm_runs[tuple(command)] = trial.trace("finish")[0] | {"losses": losses}
        return _calm_runs[tuple(command)]

    return run
