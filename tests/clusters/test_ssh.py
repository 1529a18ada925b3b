"""Jobs on hosts that are reached by ssh."""

import json
import re

import pytest

from shoal.common.job.status import State
from tests.acts import expect_size, gate, kill
from tests.clusters.page import fail_a_job_and_see_it
from tests.harness import PATIENCE, python

CLASSIFIER = python("classifier.py")


def test_hosts_give_the_bits_of_one_machine(site, bed, calm):
    """Two replicas share memory on node1, and the third is reached by gloo and an ssh alias."""
    bed.node1.resolve(node1="127.0.1.1")
    bed.node3.resolve(node3=None)
    site.plan(kill(4, 2, whom="agent"), expect_size(8, 3), gate("seen", step=12, rank=0))
    hostfile = site.write("hosts", "\ufeff# mine\r\nnode1 slots=2\r\n\r\nnickname\r\n")
    script = "import os, torch, classifier\nprint('on', os.uname().nodename)\nclassifier.main()"
    trial = site.submit("--hostfile", hostfile, "--", "python", site.write("train.py", script))
    trial.wait_for_act("gate")
    token = trial.job.folder.read_record().token
    assert not [p for p in bed.processes() if token in " ".join(p.cmdline())]
    assert "room for 3 workers" in site.shoal("scaleout", "--name", "job", status=2).stderr
    trial.open_gate("seen")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes(), len(trial.pids(0)), len(trial.pids(1))) == ([3, 2, 3], 1, 1)
    logs = site.shoal("logs", "job").stdout
    assert ("[worker-1] on node1" in logs, "[worker-2] on node3" in logs) == (True, True)
    site.wait_until_idle()


def test_discovered_hosts_resize_the_job(site, calm):
    site.write("hosts", "node1\n")
    script = site.write("discover.sh", "#!/bin/sh\ncat hosts\n", 0o755)
    site.plan(gate("more", step=3), expect_size(4, 2), gate("fewer", step=8), expect_size(9, 1))
    trial = site.submit("--host-discovery-script", script, "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    site.write("hosts", "node1\nnot a host\n")
    trial.wait_for_event("keeping the known hosts")
    site.write("hosts", "node1\nnode2:1\nnode2:1\n")
    trial.open_gate("more")
    trial.wait_for(lambda: len(trial.trace("act", do="gate")) == 2)
    site.write("hosts", "node2\n")
    trial.open_gate("fewer")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.sizes() == [1, 2, 1]
    assert "worker-0 was withdrawn with its slot on node1" in trial.events()


def test_two_jobs_share_the_hosts(site, calm):
    site.plan(
        expect_size(0, 2),
        *(gate("alone", step=3, rank=0), expect_size(4, 1)),
        *(gate("shared", step=8, rank=0), expect_size(9, 2)),
    )
    hosts = "--hosts=node1,node2"
    trial = site.submit(hosts, "--workers=auto", "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    line = "hostname > seat.draft; mv seat.draft seat; until [ -e stop ]; do sleep 0.1; done"
    site.shoal("submit", "--name=second", hosts, "--workers=1", "--", "sh", "-c", line)
    trial.open_gate("alone")
    trial.wait_for((site.folder / "seat").exists, "the second job to run")
    jobs = json.loads(site.shoal("top", "-o", "json").stdout)["jobs"]
    slots, seat = {job["job"]: job["slots"] for job in jobs}, (site.folder / "seat").read_text()
    assert slots["second"] == [f"{seat.strip()}:0"]
    assert sorted(slots["job"] + slots["second"]) == ["node1:0", "node2:0"]
    site.write("stop", "")
    trial.open_gate("shared")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert [entry["step"] for entry in trial.trace("step", rank=0)] == list(range(20))
    assert trial.sizes() == [2, 1, 2]
    site.wait_until_idle()


def test_a_new_coordinator_keeps_the_discovered_workers(site):
    script = site.write("discover.sh", "#!/bin/sh\necho node1:2\necho node2\n", 0o755)
    line = "echo up $WORLD_SIZE; until [ -e stop ]; do sleep 0.1; done"
    trial = site.submit("--host-discovery-script", script, "--", "sh", "-c", line)
    trial.wait_for(lambda: trial.log().count("up 3") == 3)
    site.run("kill", "-KILL", trial.instance("launcher").pid)
    trial.wait_for_event("a new one took over")
    site.write("stop", "")
    trial.job.wait(PATIENCE)
    assert "removed" not in trial.events() and trial.log().count("up 3") == 3


def test_the_host_of_the_coordinator_and_the_leader_is_lost(site, bed, calm):
    site.plan(gate("crash", at="compute", step=5, worker=0))
    trial = site.submit("--hosts", "ctl,node1,node2", "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    bed.ctl.crash()
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert re.search("a new one took over on node[12]", trial.events())
    assert (len(trial.pids(1)), len(trial.pids(2))) == (1, 1)
    site.wait_until_idle()


def test_a_killed_coordinator_is_replaced_with_no_shared_folder(site, bed, calm):
    site.share_nothing()
    site.plan(gate("kill", step=5, rank=0))
    trial = site.submit("--hosts", "node1,node2", "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    trial.wait_for_event("node2 does not share the job's output folder")
    bed.ctl.process(trial.instance("launcher").pid).kill()
    trial.wait_for_event("a new one took over on ctl")
    trial.open_gate("kill")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes(), len(trial.trace("start"))) == ([2], 2)
    site.wait_until_idle()


def test_a_cut_off_worker_is_dropped_and_readmitted(site, bed, calm):
    site.plan(gate("cut", at="exchange", step=3, rank=0), gate("mend", step=6), expect_size(7, 2))
    trial = site.submit("--hosts", "node1,node2", "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    bed.node2.cut_off()
    trial.open_gate("cut")
    trial.wait_for(lambda: len(trial.trace("act", do="gate")) == 2)
    bed.node2.mend()
    trial.open_gate("mend")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes(), len(trial.pids(0))) == ([2, 1, 2], 1)
    site.wait_until_idle()


def test_members_that_lose_each_other_but_not_the_coordinator(site, bed, calm):
    site.plan(gate("cut", step=3, rank=0), gate("mend", step=6), expect_size(7, 3))
    trial = site.submit("--hosts", "node1,node2,node3", "--", *CLASSIFIER)
    trial.wait_for_act("gate")
    bed.node3.block(f"ip saddr {bed.node2.address}")
    trial.open_gate("cut")
    trial.wait_for(lambda: len(trial.trace("act", do="gate")) == 2)
    trial.wait_for(lambda: trial.instance("worker-2").status == "REFUSED")
    assert "worker-2 on node3 cannot reach worker-1 on node2" in trial.instance("worker-2").note
    bed.node3.mend()
    trial.open_gate("mend")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.sizes() == [3, 2, 3]


def test_scaleout_to_a_host_that_a_member_cannot_reach(site, bed):
    bed.node2.block(f"ip saddr {bed.node1.address} tcp flags == syn", "reject with tcp reset")
    trial = site.submit(
        "--hosts", "node1,node2", "--workers", 1, "--", "sh", "-c", "echo up; sleep 999"
    )
    trial.wait_for(lambda: "up" in trial.log())
    said = site.shoal("scaleout", "--name", "job", status=1).stderr
    assert f"worker-0 on node1 cannot reach worker-1 on node2 at {bed.node2.address}:" in said
    assert "firewall" in said
    assert trial.log().count("] up") == 1
    site.shoal("delete", "job")
    site.wait_until_idle()


def test_a_host_that_is_down_does_not_hold_up_the_rest(site, bed):
    bed.node2.block("tcp dport 22", "reject with tcp reset")
    job = "--hosts", "node1,node2", "--", "sh", "-c", "echo $WORLD_SIZE"
    result = site.shoal("run", "--min-workers=1", *job)
    assert result.stdout == "1\n"
    assert "could not start on node2: ssh: connect to host node2 port 22" in result.stderr
    # With no range, half of a plain program is no success.
    assert "could not start on node2" in site.shoal("run", *job, status=1).stderr


def test_workers_listen_only_at_the_address_in_use(site, bed):
    trial = site.submit("--hosts", "node1,node2", "--", *python("plain_ddp.py"))
    trial.wait_for((site.folder / "checkpoint.pt").exists)
    for host in (bed.node1, bed.node2):
        assert host.pythons_listen_at() == {host.address}


LEADS = """import socket, torch, shoal
run, model, host = shoal.join(), torch.nn.Linear(1, 1), socket.gethostname()
run.track(model=model)
for step in run.steps(torch.ones(2, 1), batch_size=1, global_batch_size=2, max_steps=10**9):
    for batch in step:
        step.backward(model(batch).mean())
    if run.is_leader:
        for name in (host, "latest"):
            (run.output_dir / name).write_text(host)
        if host == "node2":
            break
"""


def test_a_download_has_the_files_of_every_leader(site, bed):
    site.share_nothing()
    site.write("hosts", "node1\n")
    script = site.write("discover.sh", "#!/bin/sh\ncat hosts\n", 0o755)
    trial = site.submit("--host-discovery-script", script, "--", "python", "-c", LEADS)
    trial.wait_for(lambda: trial.status().step)
    site.write("hosts", "node1\nnode2\n")
    trial.wait_for(lambda: trial.status().world_size == 2)
    site.write("hosts", "node2\n")
    trial.wait()
    site.shoal("download", "job", "--out-dir=here")
    texts = [(site.folder / "here/job" / name).read_text() for name in ("node1", "node2", "latest")]
    assert texts == ["node1", "node2", "node2"]


LEAVES_FILES = """
import os
folder = run.output_dir
(folder / "a").write_text("first")
(folder / "b").write_text("second")
(folder / "b").chmod(0)
os.symlink(os.path.abspath("elsewhere"), folder / "link")
(folder / ".hidden").mkdir(0)
os.symlink("nowhere", folder / "dangling")
os.symlink(folder, "output")
"""


def test_a_download_that_is_cut_short_fails_and_can_be_repeated(site, bed):
    site.share_nothing()
    site.write("elsewhere", "linked")
    trial = site.submit("--hosts", "node2", "--", "python", "-c", LEADS + LEAVES_FILES)
    trial.wait()
    failed = site.shoal("download", "job", "--out-dir=here", status=1)
    assert "on node2 came only in part: PermissionError" in failed.stderr
    site.run("chmod", "600", "output/b", host=bed.node2)
    site.shoal("download", "job", "--out-dir=here")
    texts = [(site.folder / "here/job" / name).read_text() for name in ("a", "b", "link")]
    assert texts == ["first", "second", "linked"]


def test_without_a_shared_folder_a_job_resumes_from_its_furthest_checkpoint(site, bed, calm):
    """Only node2 has it, and node1 would lead."""
    site.share_nothing()
    site.write("hosts", "node2\n")
    script = site.write("discover.sh", "#!/bin/sh\ncat hosts\n", 0o755)
    site.plan({"do": "meet", "at": "step", "step": 8})
    trial = site.submit("--host-discovery-script", script, "--", *CLASSIFIER)
    trial.wait_for(lambda: trial.trace("act", do="meet"))
    site.shoal("suspend", "job")
    site.write("hosts", "node1\n")
    site.shoal("resume", "job")
    trial.wait_for_event("is only on node2")
    site.write("hosts", "node1\nnode2\n")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert [entry["step"] for entry in trial.trace("step", rank=0)] == list(range(20))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--env=SHOAL_REMOTE_PYTHON=/no/python", "install Shoal at the same path on every host"),
        ("--gpus=1", "it shows 0 GPUs"),
        ("--working-dir=/dev/shm/only-here", "/dev/shm/only-here does not exist"),
    ],
)
def test_what_a_host_lacks_is_named(site, option, cause):
    site.run("mkdir", "-p", "/dev/shm/only-here")
    trial = site.submit("--hosts", "node1", "--max-restarts=0", option, "--", "true")
    assert cause in trial.wait(State.FAILED).message


@pytest.mark.long
def test_the_page_shows_a_failure_and_deletes_the_job(site):
    fail_a_job_and_see_it(site, "--hosts=node1")


def test_users_text_stays_text(site):
    words = ["a b", "$(touch pwned)", "'\"", "two\nlines", "-x"]
    env = f"--env=WORDS={words}"
    program = "import os, sys; print(str(sys.argv[1:]) == os.environ['WORDS'])"
    result = site.shoal("run", "-H", "node1", env, "--", "python", "-c", program, *words)
    assert result.stdout == "True\n"


def test_doctor(site, bed):
    bed.node2.resolve(node2="127.0.1.1")
    report = site.shoal("doctor", "--hosts", "node1,node2").stdout
    assert "warning  node2: its name, node2, resolves to 127.0.1.1" in report
    assert re.search(r"ok +network: all-reduce .* over gloo: \d+ MiB/s", report)

    bed.node2.block(f"ip saddr {bed.node1.address} tcp flags == syn")
    report = site.shoal("doctor", "--hosts", "node1,node2,nowhere", status=1).stdout
    assert "FAILED   nowhere: ssh: Could not resolve" in report
    assert re.search("FAILED +network: .*on node1 cannot reach .* on node2 .*firewall", report)
    assert site.shoal("list").stdout.count("\n") == 1


def test_a_command_does_not_wait_out_its_timeout_for_a_host_that_died(site, bed):
    trial = site.submit(
        "--hosts=node1,node2", "--workers=1", "--", "sh", "-c", "echo up; sleep 999"
    )
    trial.wait_for(lambda: "up" in trial.log())
    bed.node2.cut_off()
    asking = site.start(bed.node3, "shoal", "scaleout", "--name=job", "--timeout=1h")
    trial.wait_for_event("scaling to 2 workers")
    bed.ctl.crash()
    assert "did not answer" in asking.wait(1)
