"""What a released version has stored. These fixtures stay; a new format adds its own."""

import json
import shutil
import sys
from pathlib import Path

import shoal
from shoal.request import hardware
from tests import harness

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def test_a_home_of_format_1_opens_and_its_job_resumes(lab):
    home = shutil.copytree(FORMAT_1 / "home", lab.folder / "home")
    for path in home.glob("jobs/kept/*.json"):
        path.write_text(path.read_text().replace("/HOME", str(home)))
    job = shoal.get("kept")
    assert (job.status().status, job.status().step) == ("SUSPENDED", 2)
    assert "[worker-0] started" in job.logs()
    assert [line["step"] for line in job.metrics()] == [0, 1]
    assert job._handle.history().events[-1].message.startswith("job kept suspended")
    assert hardware.read_spec("pair") == hardware.Hardware(2, 1, "gpu-full", memory="4Gi")
    (home / "python").symlink_to(lab.script(f'#!/bin/sh\nexec {sys.executable} "$@"')[1])
    (home / "python").chmod(0o700)
    job.resume()
    assert job.wait(harness.PATIENCE).step == 6
    assert [line["step"] for line in job.metrics()] == list(range(6))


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
