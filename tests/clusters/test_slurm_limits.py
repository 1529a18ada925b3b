"""Submit limits, on a Slurm that keeps accounts."""

import pytest

from tests.clusters.test_slurm import UNTIL_STOP, idle_cluster, occupy, queue  # noqa: F401
from tests.clusters.testbed import USER, Testbed

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def testbed():
    with Testbed(keeps_accounts=True) as bed:
        manage(bed, "add", "account", "team")
        manage(bed, "add", "user", USER, "account=team")
        yield bed


def manage(bed, *words):
    result = bed.ctl.run("sacctmgr", "--immediate", *words, root=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("holder", "limit", "reason"),
    [
        (("account", "team"), "GrpSubmitJobs", "AssocGrpSubmitJobsLimit"),
        (("user", USER), "MaxSubmitJobs", "AssocMaxSubmitJobLimit"),
        (("qos", "normal"), "MaxSubmitJobsPerUser", "QOSMaxSubmitJobPerUserLimit"),
    ],
)
def test_a_job_grows_once_another_has_made_room(site, bed, request, holder, limit, reason):
    manage(bed, "modify", *holder, "set", f"{limit}=2")
    request.addfinalizer(lambda: manage(bed, "modify", *holder, "set", f"{limit}=-1"))
    other = occupy(site)
    trial = site.submit("--on=slurm", "--workers=2", "--min-workers=1", "--", *UNTIL_STOP)
    trial.wait_for_event(f"waiting for Slurm: sbatch: {reason}")
    assert reason in site.shoal("submit", "--on=slurm", "true", status=2).stderr
    site.run("scancel", other)
    trial.wait_for(lambda: "up 1" in trial.log())
    assert "rejected" not in trial.events()
    site.write("stop", "")
    trial.wait()
