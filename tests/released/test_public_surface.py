"""What programs and users may rely on. A line of the fixture may be added, and never changed."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import msgspec
import pytest

import shoal
import shoal.notebook
from shoal.cli.main import shoal as root
from shoal.cli.ui.server import ROUTES
from shoal.client.request.options import Options
from shoal.common.job.status import Event, Instance, JobStatus
from shoal.kubernetes.manifests import job_file

PINNED = Path(__file__).parents[1] / "fixtures/public-surface.txt"
REFERENCE = Path(__file__).parents[2] / "docs/api.md"


def commands(command=root, path=()):
    yield path, command
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, name), (*path, name))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def python_names():
    for module in (shoal, shoal.notebook):
        for name in module.__all__:
            value, whole = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield whole + signature(value)
                continue
            yield whole + (signature(value.__init__) if name == "FabricModel" else "")
            for member in [*vars(value), *getattr(value, "__annotations__", ())]:
                if not member.startswith("_"):
                    found = getattr(value, member, None)
                    yield f"{whole}.{member}" + (signature(found) if callable(found) else "")


def adapters():
    """Read, and not imported, since Lightning takes seconds."""
    source = Path(shoal.__file__).parent / "training/adapters"
    install = (source / "transformers/patches.py").read_text()
    yield "shoal.transformers." + re.search(r"def (install\(.*\))", install)[1]
    strategy = (source / "lightning/strategy.py").read_text()
    yield "shoal.lightning.ShoalStrategy(" + re.search(r"__init__\(self, (.*\))", strategy)[1]


def surface():
    yield from python_names()
    yield from adapters()
    for path, command in commands():
        options = [p for p in command.params if isinstance(p, click.Option)]
        flags = [flag for option in options for flag in option.opts + option.secondary_opts]
        yield from (" ".join(("shoal", *path, flag)).strip() for flag in ["", *flags])
    for kind in (JobStatus, Instance, Event, Options):
        yield from (f"{kind.__name__}: {field.name}" for field in msgspec.structs.fields(kind))
    yield from (f"ElasticJob: {name}" for name in job_file.SPEC["properties"])
    yield from (f"{method} {path}" for route, (method, path) in ROUTES.items() if route != "page")


def test_the_surface_is_as_pinned():
    assert sorted(surface()) == PINNED.read_text().splitlines()


def test_the_reference_page_has_every_python_name():
    documented = set(re.findall(r"\w+", REFERENCE.read_text()))
    names = {name.partition("(")[0].rpartition(".")[2] for name in python_names()}
    assert names <= documented


@pytest.mark.parametrize("path", [p for p, _ in commands() if p[:1] != ("pod",)], ids=" ".join)
def test_every_help_has_an_example(path, capsys):
    try:
        root.main([*path, "--help"], "shoal", standalone_mode=False, obj={})
    except SystemExit as exit:
        assert not exit.code
    assert re.search(r"Example: .*shoal", capsys.readouterr().out)


def test_the_shell_completes_commands_and_jobs(tmp_path):
    (tmp_path / "jobs/digits").mkdir(parents=True)
    script = """eval "$(_SHOAL_COMPLETE=bash_source shoal)"
        for line in "shoal scaleo" "shoal logs d" "shoal submit --max-w"; do
            COMP_WORDS=($line) COMPREPLY=(); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _shoal_completion shoal; echo "${COMPREPLY[@]}"
        done"""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"SHOAL_HOME": str(tmp_path), "PATH": path}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert result.stdout.split() == ["scaleout", "digits", "--max-workers"], result.stderr
