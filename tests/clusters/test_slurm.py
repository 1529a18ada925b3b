"""Jobs on a real Slurm, as a user who is not root."""

import json
import re
import sys

import pytest

from shoal.common.job.status import State
from tests.acts import gate
from tests.clusters.page import fail_a_job_and_see_it
from tests.harness import EXAMPLES, python, wait_until

CLASSIFIER = python("classifier.py")
UNTIL_STOP = "sh", "-c", "echo up $RANK; until [ -e stop ]; do sleep 0.1; done"


@pytest.fixture(autouse=True)
def idle_cluster(bed, site):
    def is_idle():
        return site.run("sinfo", "-h", "-p", "gpu", "-o", "%D %t", status=None).stdout == "3 idle\n"

    wait_until(is_idle, "three idle nodes")
    yield
    bed.restore()
    site.run("scancel", "--me")


def queue(site, form="%i"):
    return site.run("squeue", "-h", "-o", form).stdout.split("\n")[:-1]


def sbatch(site, *lines):
    script = site.write("job.sh", "\n".join(("#!/bin/bash", *lines, "")))
    return site.run("sbatch", "--parsable", script).stdout.strip()


def occupy(site, *options):
    command = "sbatch", "--parsable", "--exclusive", "-o", "/dev/null", *options, "--wrap=sleep 999"
    return site.run(*command).stdout.strip()


def get(site):
    return json.loads(site.shoal("get", "job", "-o", "json").stdout)


def test_an_allocation_of_two_nodes_with_four_gpus_each(site):
    header = "partition=gpu nodes=2 ntasks-per-node=4 cpus-per-task=36 gres=gpu:v100:4 export=ALL"
    show = "echo $RANK/$WORLD_SIZE $(hostname) $CUDA_VISIBLE_DEVICES"
    job = sbatch(
        site,
        *(f"#SBATCH --{option}" for option in header.split()),
        '#SBATCH --output="train.%j.%N.out"\n#SBATCH --error="train.%j.%N.err"\n#SBATCH -t 1:00:00',
        f"shoal run -- sh -c '{show}'",
    )
    site.trial().wait()
    wait_until(lambda: not queue(site), "the allocation to end")
    printed = (site.folder / f"train.{job}.node1.out").read_text().splitlines()
    assert sorted(printed) == [f"{rank}/8 node{1 + rank // 4} {rank % 4}" for rank in range(8)]
    site.wait_until_idle()


def test_an_output_on_a_nodes_own_disk_is_refused(site, bed):
    line = f"shoal run --output-dir {bed.private}/out -- {' '.join(python('classifier.py'))}"
    sbatch(site, "#SBATCH --partition=gpu --nodes=2", line)
    trial = site.trial()
    assert "give a shared --output-dir" in trial.wait(State.FAILED).message
    assert not trial.trace("step")


def test_an_allocation_that_loses_a_node_shrinks(site, bed, calm):
    site.plan(gate("crash", at="compute", step=4, worker=1))
    command = f"shoal run --liveness-timeout=5 -- {' '.join(CLASSIFIER)}"
    sbatch(site, "#SBATCH --nodes=2 --no-kill", command)
    trial = site.trial()
    trial.wait_for_act("gate")
    bed.hosts[trial.instance("worker-1").node].crash()
    assert (trial.result(), trial.sizes()) == (calm(CLASSIFIER)["hash"], [2, 1])


def test_mnist_grows_shrinks_and_outlives_its_allocations(site, bed, lab):
    """The example runs as it is, but holds at the end of a step until the test is through."""
    script = site.write(
        "paced.py",
        "import os, runpy, time, torch\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step\n"
        "after_each_step(lambda *_: os.path.exists('hurry') or time.sleep(1.5))\n"
        f"runpy.run_path({str(EXAMPLES / 'mnist.py')!r}, run_name='__main__')\n",
    )
    options = "--on=slurm", "--partition=gpu", "--preemptible-partition=low", "--time=2"
    trial = site.submit(*options, "--sbatch=--exclusive", "--", "python", script, "--epochs=8")

    def running():
        return [i for i in trial.status().instances if i.role == "worker" and i.status == "RUNNING"]

    (first,) = trial.wait_for(running)
    site.shoal("scaleout", "--name=job", "--count=2")
    assert sorted(queue(site, "%P")) == ["gpu", "low", "low"]
    site.shoal("scalein", "--name=job")
    (_, extra) = running()

    intruder = occupy(site, f"--nodelist={extra.node}")
    trial.wait_for_event("worker-1 left on a signal")
    trial.wait_for(lambda: len(running()) == 2 and extra.node not in [i.node for i in running()])
    site.run("scancel", intruder)

    victim = next(i for i in running() if i.node != first.node)
    bed.hosts[victim.node].crash()
    trial.wait_for_event(f"{victim.name.removeprefix('job-')} was lost")
    bed.hosts[victim.node].boot()

    trial.wait_for_event("worker-0 handed over ahead of its time limit")
    wait_until(lambda: first.allocation not in queue(site), "the first allocation to end")
    trial.wait_for(lambda: trial.instance("launcher").node != first.node)

    def has_time_to_finish():
        """A handover in the script's ending would have that ending run again."""
        for job in (jobs := queue(site)):
            bed.ctl.run("scontrol", "update", f"JobId={job}", "TimeLimit=30", root=True)
        return len(jobs) == len(running()) == 2 and set(queue(site, "%l")) == {"30:00"}

    trial.wait_for(has_time_to_finish)
    site.write("hurry", "")
    trial.wait()
    assert "resuming from" not in trial.log()
    local = lab.start([sys.executable, str(EXAMPLES / "mnist.py"), "--epochs=8"])
    local.wait()
    assert re.findall("weights (.*)", trial.log()) == re.findall("weights (.*)", local.log()) != []
    wait_until(lambda: not queue(site), "the queue to empty")


def test_with_no_overlap_a_successor_takes_over_through_a_checkpoint(site, calm):
    """The last worker is preempted, so nothing at all of the job runs for a while."""
    site.plan({"do": "meet", "at": "step", "step": 4})
    trial = site.submit("--partition=low", "--sbatch=--nodelist=node1", "--", *CLASSIFIER)
    trial.wait_for_act("meet")
    intruder = occupy(site, "--nodelist=node1")
    wait_until(lambda: "waiting in the queue" in get(site)["message"], "the job to wait")
    (successor,) = get(site)["instances"]
    assert re.fullmatch(
        rf"Slurm job {successor['allocation']} is pending \(.+\)", successor["note"]
    )
    site.run("scancel", intruder)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 5" in trial.events()


def test_a_pending_job_is_shown_resized_suspended_and_deleted(site):
    blocker = occupy(site, "--nodes=3")
    trial = site.submit("--on=slurm", "--min-workers=2", "--gres=gpu:v100:2", "--", *UNTIL_STOP)
    status = get(site)
    (job,) = set(queue(site)) - {blocker}
    assert (status["status"], [i["allocation"] for i in status["instances"]]) == (
        "PENDING",
        [job] * 2,
    )
    wait_until(lambda: "(Resources)" in site.shoal("get", "job").stdout, "Slurm's reason")
    assert "SUSPENDED" in site.shoal("suspend", "job").stdout.upper()
    assert queue(site) == [blocker]
    site.shoal("resume", "job")
    site.run("scancel", *set(queue(site)) - {blocker})
    assert get(site)["status"] == "SUSPENDED"
    site.shoal("resume", "job")
    site.shoal("scaleout", "--name=job")
    assert get(site)["workers"] == 3
    site.run("scancel", blocker)
    trial.wait_for(lambda: "up 5" in trial.log())
    assert sorted(queue(site, "%D")) == ["1", "2"]
    assert "[worker-2] up 5" in site.shoal("logs", "job").stdout
    assert (site.folder / site.shoal("download", "job").stdout.strip() / "job.log").exists()
    site.shoal("delete", "job")
    assert queue(site) == []
    site.wait_until_idle()


def test_scancel_is_not_fought(site):
    trial = site.submit("--on=slurm", "--workers=3", "--min-workers=1", "--", *UNTIL_STOP)
    trial.wait_for(lambda: "up 2" in trial.log())
    site.run("scancel", trial.instance("worker-0").allocation)  # The coordinator's.
    trial.wait_for(lambda: trial.events().count("the coordinator runs on") == 2)
    trial.wait_for(lambda: trial.status().world_size == 2)
    assert len(list(trial.job.folder.path.glob("slurm/*.log"))) == 3
    site.run("scancel", "--me")
    trial.wait(State.SUSPENDED)
    wait_until(lambda: not queue(site), "the queue to empty")
    assert len(list(trial.job.folder.path.glob("slurm/*.log"))) == 3


def test_a_worker_that_is_requeued_is_replaced(site):
    trial = site.submit("--on=slurm", "--workers=2", "--", *UNTIL_STOP)
    trial.wait_for(lambda: "up 1" in trial.log())
    site.run("scontrol", "requeue", requeued := trial.instance("worker-1").allocation)
    trial.wait_for(lambda: trial.log().count("up 1") == 2)
    wait_until(lambda: requeued not in queue(site), "the old job to be cancelled")


def test_pending_workers_are_withdrawn(site):
    trial = site.submit("--gres=gpu:3", "--sbatch=--nodelist=node3", "--", *UNTIL_STOP)
    trial.wait_for(lambda: "up 2" in trial.log())
    assert " is pending (" in site.shoal("scaleout", "--name=job", "-t", 5, status=1).stderr
    site.shoal("scaleout", "--name=job", "--timeout=0")
    trial.wait_for(lambda: [i for i in trial.status().instances if i.status == "PENDING"])
    site.shoal("scalein", "--name=job")
    wait_until(lambda: queue(site, "%T") == ["RUNNING"], "the pending jobs to be cancelled")


def test_a_restarting_controller_is_waited_out(site, bed):
    trial = site.submit("--on=slurm", "--", *UNTIL_STOP)
    trial.wait_for(lambda: "up 0" in trial.log())
    assert bed.ctl.run("scontrol", "shutdown", "slurmctld", root=True).returncode == 0
    scaling = site.start(bed.ctl, "shoal", "scaleout", "--name=job")
    trial.wait_for_event("waiting for Slurm")
    assert bed.ctl.run("slurmctld", root=True).returncode == 0
    scaling.wait()
    assert len(queue(site)) == 2
    site.write("stop", "")
    trial.wait()


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--partition=none", "invalid partition specified: none"),
        ("--preemptible-partition=none", "invalid partition specified: none"),
        ("--gres=gpu:a100:1", "Requested node configuration is not available"),
    ],
)
def test_a_rejection_gives_slurms_reason_and_leaves_nothing(site, option, reason):
    assert reason in site.shoal("submit", option, "--", "true", status=2).stderr
    assert (queue(site), site.shoal("list").stdout.count("\n")) == ([], 1)


def test_a_failing_set_up_is_quoted(site):
    trial = site.submit("--setup=module load cuda", "--", "true")
    assert "module: command not found; --setup failed" in trial.wait(State.FAILED).message


@pytest.mark.long
def test_the_page_shows_a_failure_and_deletes_the_job(site):
    fail_a_job_and_see_it(site)
    wait_until(lambda: not queue(site), "an empty queue")


def test_users_text_stays_text(site, bed):
    odd = bed.users_folder(site.folder / "a b'\"$HOME\n%j\\")
    site.env["SHOAL_HOME"] = odd / "home"
    words = ["a b", "$(touch pwned)", "'\"", "two\nlines"]
    program = "import os, sys; print(ascii([os.getcwd(), os.environ['SET'], *sys.argv[1:]]))"
    setup = site.write("setup.sh", "\ufeff# mine\r\nexport SET='by hand'\r\n")
    options = f"--working-dir={odd}", f"--setup={setup}", "--sbatch=--comment=a 'b'\n#SBATCH -p no"
    result = site.shoal(
        "run", *options, "--sbatch=--wckey=a b", "--", "python", "-c", program, *words
    )
    assert result.stdout == ascii([str(odd), "by hand", *words]) + "\n"


def test_a_home_that_the_nodes_do_not_share_is_named(site):
    site.share_nothing()
    assert (
        "a folder that nodes share" in site.submit("--on=slurm", "true").wait(State.FAILED).message
    )


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_job_that_sizes_itself_gives_an_allocation_back_and_is_verified(site, calm):
    options = "--partition=gpu", "--autoscale", "--max-workers=3", "--liveness-timeout=30s"
    trial = site.submit(*options, "--", *python("paced.py"))
    for event in ("trying 2 workers", "trying 3 workers", "settled on 2 workers"):
        trial.wait_for_event(f"autoscale: {event}")
    wait_until(lambda: len(queue(site)) == 2, "the third allocation to end")
    site.write("stop", "")
    result, steps = trial.result(), trial.trace("finish")[0]["steps"]
    assert trial.sizes()[:3] == [1, 2, 3]
    assert result == calm(python("paced.py", steps))["hash"]
    assert "is reproduced bit for bit" in site.shoal("verify", "job").stdout
