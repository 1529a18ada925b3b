"""What the real kubectl, with no cluster, makes of a dry run."""

import json
import os
import subprocess

from tests.clusters.testbed import ROOT
from tests.harness import shoal

KUBECTL = ROOT / ".tools/kubernetes/conda/bin/kubectl"


def test_text_stays_text(tmp_path):
    words = ["python", "y", "N", "oFF", "1e-3", "0o17", "09", "1_0", "~", "1:30"]
    options = "--on=kubernetes", "--image=a", "--name=y", "--label=N=1e3", "--dry-run"
    env = os.environ | {"SHOAL_HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "none")}
    printed = shoal("submit", *options, "--", *words, env=env).stdout
    read = KUBECTL, "annotate", "--local", "-f", "-", "-o", "json", "read=yes"
    job = json.loads(subprocess.check_output(read, input=printed, text=True, env=env))
    assert (job["spec"]["command"], job["metadata"]["name"]) == (words, "y")
    assert job["metadata"]["labels"]["N"] == "1e3"
