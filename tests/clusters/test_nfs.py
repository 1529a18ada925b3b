"""Jobs whose folders are on NFS. The tests themselves are in `on_nfs.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT

HERE = Path(__file__).parent


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("version", "without"), [("3", "claim"), ("4.2", "TestAStaleFile")])
def test_on_a_real_server(version, without):
    machine = HERE / "nfs-testbed.sh", "run", ROOT / ".tools/nfs", version
    tests = sys.executable, "-m", "pytest", HERE / "on_nfs.py", "-p", "no:cacheprovider"
    options = "--basetemp=/run/here/tests", "--timeout=1500", "--color=no", f"-k=not {without}"
    command = *machine, "env", "SHOAL_TEST_PATIENCE=900", *tests, *options
    console = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, check=True)
    assert "the command succeeded" in console.stdout, console.stdout
