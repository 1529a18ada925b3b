"""What srun is asked for, to run a job's workers in its image."""

import shlex

import pytest

from shoal.api import submitting
from shoal.backends.slurm import login_node
from shoal.client import submission
from shoal.client.request.options import Options
from shoal.common.job.store import JobFolder
from shoal.errors import UsageError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def resolve(**options):
    usual = {"name": "job", "command": ("true",), "image": "a", "container_runtime": "pyxis"}
    return submitting.resolve(Options(**usual | options))


def before_python(spec):
    words = shlex.split(submitting.describe(spec).partition("# Each")[0].splitlines()[-2])
    return words[: words.index("python3")]


def test_pyxis(tmp_path):
    spec, notes = resolve(image="nvcr.io#a/b:1", data_dir=("/sets:/data",), output_dir="s3://a/b")
    assert before_python(spec) == [
        "--container-image=nvcr.io#a/b:1",
        f"--container-mounts=/sets:/data,{tmp_path}:{tmp_path},"
        f"{tmp_path}/jobs/job:{tmp_path}/jobs/job",
        f"--container-workdir={tmp_path}",
    ]
    assert notes + submission.notes(spec) == []


def test_apptainer_gets_the_gpus_and_a_file_by_its_whole_path(tmp_path):
    (tmp_path / "my $image.sif").touch()
    spec, _ = resolve(container_runtime="apptainer", image="my $image.sif", gpus=1)
    assert before_python(spec)[-2:] == ["--nv", f"{tmp_path}/my $image.sif"]


def test_an_image_alone_is_ignored_as_it_always_was():
    spec, _ = resolve(container_runtime=None, on="slurm")
    assert "container" not in submitting.describe(spec).replace(
        str(JobFolder.named("job").path), ""
    )
    assert submission.notes(spec) == ["--image: ignored without --container-runtime"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"container_runtime": "docker"}, "choose from apptainer, singularity, pyxis"),
        ({"image": None}, "needs --image"),
        ({"image": "--fakeroot"}, "needs --image"),
        ({"on": "ssh"}, "for --on slurm"),
        ({"data_dir": ("/a,/b",)}, "cannot mount '/a,/b', since it has ','"),
        ({"output_dir": "/a b"}, "since it has ' '"),
        ({"command": ("torchrun a.py",)}, "starts its own replicas"),
        ({"sbatch": ("--container-image=a",)}, "write --container-runtime pyxis"),
    ],
)
def test_what_cannot_work_is_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        resolve(**options)


def test_pyxis_own_complaint_is_quoted(tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/7.log").write_text(
        "pyxis: importing docker image ...\n"
        "slurmstepd: error: pyxis: container start failed with error code: 1\n"
        "slurmstepd: error: pyxis:     enroot-switchroot: failed to execute: /bin/bash\n"
        "slurmstepd: error: pyxis: couldn't start container\n"
        "srun: error: node1: task 0: Exited with exit code 1\n"
    )
    assert login_node.last_words(JobFolder(tmp_path), "7").endswith("to execute: /bin/bash")
