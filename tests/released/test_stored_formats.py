"""What a released version has stored. These fixtures stay; a new format adds its own."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

import shoal
from shoal.client.request import hardware
from tests import harness
from tests.released.test_golden import GOLDEN

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def home(lab):
    """The fixture has placeholders for what belongs to a machine."""
    home = shutil.copytree(FORMAT_1 / "home", lab.folder / "home")
    environment = msgspec.json.encode({**os.environb, b"SCRATCH": bytes(home)}).decode()
    shutil.copy(harness.PROGRAMS / "golden.py", home)  # Where a warm start looks for a module.
    for path in home.glob("jobs/*/*.json"):
        text = path.read_text().replace("/HOME", str(home)).replace("./python", sys.executable)
        path.write_text(text.replace('"environment":{}', f'"environment":{environment}'))
    return home


def test_a_home_of_format_1_opens_and_its_job_resumes(home):
    job = shoal.get("kept")
    assert (job.status().status, job.status().step) == ("SUSPENDED", 2)
    assert "[worker-0] started" in job.logs()
    assert [line["step"] for line in job.metrics()] == [0, 1]
    assert job._handle.history().events[-1].message.startswith("job kept suspended")
    assert hardware.read_spec("pair") == hardware.Hardware(2, 1, "gpu-full", memory="4Gi")
    job.resume()
    assert job.wait(harness.PATIENCE).step == 6
    assert [line["step"] for line in job.metrics()] == list(range(6))


def test_a_suspended_job_ends_with_the_bits_of_the_release_that_began_it(home):
    trial = harness.Trial(shoal.get("golden")._handle, home)
    assert harness.shoal("resume", "golden", "--workers", 2).returncode == 0
    assert trial.result().startswith(GOLDEN["tree"])
    assert trial.trace("step")[0]["step"] == 7


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11's bytecode")
def test_a_suspended_notebook_job_ends_with_the_bits_of_the_release_that_began_it(home):
    cell = runpy.run_path(str(harness.PROGRAMS / "notebook_cell.py"))
    cell["fabric"].resume("notebook")
    assert [weight.hex() for weight in cell["model"].weight.tolist()] == [
        "0x1.4beb9e0000000p-1",
        "0x1.b0bad40000000p-1",
        "0x1.c3af200000000p-1",
        "0x1.528b220000000p-1",
    ]
    assert cell["halving"].epochs == [0, 1, 2, 3]
    assert "resuming from the checkpoint of step 6" in shoal.get("notebook").logs()


def test_a_newer_format_is_refused(lab):
    home = shutil.copytree(FORMAT_1 / "home", lab.folder / "elsewhere")
    record = home / "jobs/kept/job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    result = harness.shoal("resume", "kept", env={"SHOAL_HOME": str(home)})
    assert (result.returncode, "upgrade Shoal" in result.stderr) == (1, True)


def test_a_job_file_of_v1_runs(lab):
    shoal.apply(FORMAT_1 / "job.yaml", on="local")
    job = shoal.get("every-field")
    job.wait(harness.PATIENCE)
    assert job.logs().count("] hello 4\n") == 4


def test_checkpoints_of_format_2_resume(lab):
    """With a second timeline, a name, frozen weights, a broadcast and streams."""
    output = shutil.copytree(FORMAT_1.with_name("format-2"), lab.folder / "output")
    trial = lab.start([*harness.python("format_2.py"), "6"], workers=2, output_dir=str(output))
    trial.wait()
    assert [entry["step"] for entry in trial.trace("step", rank=0)] == [3, 4, 5]
    assert trial.trace("finish", leader=True)[0]["facts"] == [2, 16384.0, -144.0]
