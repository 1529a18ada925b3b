import contextlib
import gc
import hashlib
import json
from pathlib import Path

import pytest

from shoal.backends.local import TEMPLATE_VARIABLE
from shoal.client.folder_job import FolderJob
from shoal.common.job import launch
from shoal.common.job.store import JobFolder
from shoal.common.spawn import client
from tests import forks
from tests import template as shared_template
from tests.harness import Lab, WarmPython, environment_of_jobs, start_template, wait_until

_TEMPLATE = pytest.StashKey()


def pytest_collection_finish():
    gc.freeze()  # A loop that runs in this process searches the heap when it is left early.


@pytest.fixture
def whole_exits(monkeypatch):
    """Replicas end as Python ends, with nothing left out."""
    monkeypatch.setenv(shared_template.WHOLE_EXITS, "1")


def pytest_configure_node(node):
    """Gives all of pytest's workers one template."""
    if _TEMPLATE not in node.config.stash:
        with environment_of_jobs():
            node.config.stash[_TEMPLATE] = shared = start_template(shared_template)
        node.config.add_cleanup(shared.stop)
    node.workerinput["template"] = node.config.stash[_TEMPLATE].address


@pytest.fixture(scope="session")
def template(request):
    """Imports torch once for all jobs, which would otherwise take seconds each."""
    with environment_of_jobs():
        given = getattr(request.config, "workerinput", {}).get("template")
        yield (shared := client.Template(given) if given else start_template(shared_template))
    shared.stop()


@pytest.fixture(scope="session")
def fork_server(template):
    """Its address. It starts after the template, whose environment the jobs have."""
    with forks.serving() as address:
        yield address


@pytest.fixture
def forked_commands(monkeypatch, fork_server):
    monkeypatch.setenv(shared_template.FORKS, fork_server)


@pytest.fixture
def real_starts(lab, monkeypatch):
    """Commands, coordinators and agents start a new Python. Replicas still use the template."""
    monkeypatch.delenv(shared_template.FORKS)


@pytest.fixture
def lab(tmp_path, monkeypatch, template, forked_commands):
    """A private place for real jobs. Nothing of them outlives the test."""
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


@pytest.fixture(scope="session")
def calm_runs(tmp_path_factory, worker_id):
    """A folder that pytest's workers share."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture
def calm(lab, calm_runs):
    """The oracle: the final record of the same command on one undisturbed worker. It is kept by
    the command alone, so the environment must not matter to it."""

    def run(command):
        record = calm_runs / f"calm-{hashlib.sha256(repr(command).encode()).hexdigest()}"
        if not record.exists():
            trial = lab.start(command)
            trial.wait()
            losses = [entry.get("loss") for entry in trial.trace("step")]
            draft = trial.scratch / "record"
            draft.write_text(json.dumps(trial.trace("finish")[0] | {"losses": losses}))
            draft.replace(record)
        return json.loads(record.read_text())

    return run
