"""Workers under the real Apptainer, in an image that cannot call Slurm."""

import sys
from pathlib import Path

import pytest

from shoal.common.job.status import State
from tests.acts import expect_size, gate
from tests.clusters.test_slurm import CLASSIFIER, get, idle_cluster, occupy, sbatch  # noqa: F401
from tests.clusters.testbed import PATH, ROOT, system
from tests.harness import wait_until

pytestmark = pytest.mark.long

TOOLS = ROOT / ".tools/apptainer/bin"
SHOW = """import os, subprocess, classifier
can_queue = subprocess.run(["test", "-e", "/run/munge"]).returncode == 0
print("in", open("/mark").read(), os.environ["KEPT"], os.environ["GIVEN"], can_queue)
classifier.main()"""
SHOWN = "in the image image's user's False"


@pytest.fixture
def in_image(site):
    """The options. The image borrows this machine's programs. It is a folder, since a user
    can mount a SIF file only where /dev/fuse is open to all."""
    assert (TOOLS / "apptainer").exists(), "`make test-long` installs Apptainer"
    root = site.folder / "root"
    for folder in (".singularity.d/env", "usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (root / link).symlink_to(f"usr/{link}")
    (root / "mark").write_text("the image")
    variables = f'export PATH={PATH} KEPT="image\'s" GIVEN="image\'s"'
    (root / ".singularity.d/env/90-environment.sh").write_text(variables)
    build = "apptainer", "--quiet", "build", "--sandbox", site.folder / "image", root
    system(*build, env={"PATH": f"{TOOLS}:{PATH}", "HOME": str(site.folder / "builder")})
    site.env |= {"PATH": f"{PATH}:{TOOLS}", "KEPT": "submitter's"}
    site.write("train.py", SHOW)
    borrowed = {"/usr", *(Path(path).resolve() for path in (ROOT, sys.prefix, sys.base_prefix))}
    mounts = (f"--data-dir={path}" for path in borrowed)
    return "--container-runtime=apptainer", "--image=image", *mounts


def test_a_job_grows_and_outlives_its_coordinators_allocation(site, in_image, calm):
    meet = {"do": "meet", "at": "step", "step": 6, "rank": 0}
    site.plan(gate("grow", step=2), expect_size(3, 2), meet, expect_size(7, 1))
    trial = site.submit(*in_image, "--env=GIVEN=user's", "--", "python", "train.py")
    trial.wait_for_act("gate")
    site.shoal("scaleout", "--name=job", "--timeout=0")
    trial.open_gate("grow")
    trial.wait_for_act("meet")
    site.run("scancel", trial.instance("worker-0").allocation)
    assert (trial.result(), trial.sizes()) == (calm(CLASSIFIER)["hash"], [1, 2, 1])
    assert trial.log().count(SHOWN) == 2
    site.wait_until_idle()


def test_a_last_worker_that_is_preempted_saves_its_state(site, in_image, calm):
    site.plan({"do": "meet", "at": "step", "step": 4})
    place = "--partition=low", "--sbatch=--nodelist=node1", "--env=GIVEN=user's"
    trial = site.submit(*in_image, *place, "--", "python", "train.py")
    trial.wait_for_act("meet")
    intruder = occupy(site, "--nodelist=node1")
    wait_until(lambda: "waiting in the queue" in get(site)["message"], "the job to wait")
    site.run("scancel", intruder)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 5" in trial.events()


def test_inside_an_allocation(site, in_image, calm):
    line = f'shoal run {" ".join(in_image)} -e "GIVEN=user\'s" -- python train.py'
    sbatch(site, "#SBATCH --nodes=2", line)
    trial = site.trial()
    assert (trial.result(), trial.log().count(SHOWN)) == (calm(CLASSIFIER)["hash"], 2)
    site.wait_until_idle()


@pytest.mark.parametrize("way", ["queue", "allocation"])
def test_a_missing_image_is_named(site, in_image, way):
    options = in_image[0], "--image=/gone.sif", "--max-restarts=0", "true"
    if way == "queue":
        trial = site.submit(*options)
    else:
        sbatch(site, f"shoal run {' '.join(options)}")
        trial = site.trial()
    assert "could not open image /gone.sif" in trial.wait(State.FAILED).message


def test_doctor(site, in_image):
    printed = site.shoal("doctor", *in_image).stdout
    assert "image: apptainer runs it, with torch 2." in printed
    printed = site.shoal("doctor", "--container-runtime=pyxis", "--image=a", status=1).stdout
    assert "FAILED   image a: this site's srun has no Pyxis" in printed
