"""The same `shoal torchrun` on each host, with hosts that fail and addresses that mislead."""

import json
import re

import pytest

from shoal.common.job.status import State
from tests.acts import expect_size, gate
from tests.clusters.site import LIVENESS
from tests.harness import PROGRAMS, python

CLASSIFIER = python("classifier.py")
C10D = ("--rdzv_backend=c10d", "--rdzv_endpoint=node1:1234", "--rdzv_id=1")


def torchrun(site, host, *arguments, env=None):
    return site.start(host, "shoal", "torchrun", LIVENESS, *arguments, env=env)


def etcd(site):
    return "--rdzv-backend=etcd", "--rdzv-endpoint=ctl", f"--rdzv-id={site.name}"


def test_a_second_node_joins_and_the_first_dies(site, bed):
    """A DDP script, on hosts whose own names resolve to loopback, as Debian sets them up."""
    bed.node1.resolve(node1="127.0.1.1")
    bed.node2.resolve(node2="127.0.1.1")
    site.write("main.py", (PROGRAMS / "plain_ddp.py").read_text())
    flags = ["--nnodes=1:2", "--nproc_per_node=1", "--max_restarts=3", *C10D]
    command = ["shoal", "torchrun", *flags, "main.py", "--if_name", "enp4s0", "--batch_size", "512"]
    first = site.start(bed.node1, *command, env={"LOGLEVEL": "INFO"})
    first.wait_for("[0, 1, 0, 0]")
    second = site.start(bed.node2, *command, env={"LOGLEVEL": "INFO"})
    second.wait_for("[1, 2, 0, 0]")
    name = site.trial().name
    assert name in site.shoal("list", host=bed.node3).stdout
    status = json.loads(site.shoal("get", name, "-o", "json", host=bed.node3).stdout)
    assert [instance["node"] for instance in status["instances"]] == ["node1", "node1", "node2"]
    assert "[worker-1] [1, 2, 0, 0]" in site.shoal("logs", name, host=bed.node3).stdout
    bed.node1.crash()
    second.wait_for("[0, 1, 0, ")
    site.write("stop", "")
    assert f"job {name} succeeded" in second.wait()


@pytest.mark.parametrize(
    ("names", "endpoint"),
    [
        ({"node1": {"node1": "127.0.1.1"}}, "node1"),
        ({"node2": {"node2": "127.0.1.1"}}, "node1"),
        ({"node1": {"node1": "127.0.1.1"}}, "192.168.77.11"),
        ({"node2": {"node2": "10.99.0.2"}}, "node1"),
        ({"node2": {"node2": "192.168.99.2"}, "node1": {"node2": "192.168.99.2"}}, "node1"),
        ({"node1": {"node1": None}, "node2": {"node2": None}}, "192.168.77.11"),
    ],
)
def test_what_a_hosts_name_resolves_to_does_not_matter(site, bed, names, endpoint):
    for host, entries in names.items():
        bed.hosts[host].resolve(**entries)
    for host, address in ((bed.node1, "10.98.0.1"), (bed.node2, "10.99.0.2")):
        add_interface(host, address)
    script = site.write(
        "sum.py",
        "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
        "dist.all_reduce(value := torch.ones(1))\nprint('sum', int(value))\n"
        "dist.destroy_process_group()",
    )
    flags = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", script
    cold = {"SHOAL_WARM_START": "0"}  # It imports less, and this runs often.
    for node in [torchrun(site, host, *flags, env=cold) for host in (bed.node2, bed.node1)]:
        assert "sum 2" in node.wait()


def test_an_endpoint_that_is_an_address_is_the_only_one_open(site, bed):
    add_interface(bed.node1, "10.98.0.1")
    flags = "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint={bed.node1.address}"
    site.plan(gate("look", step=3))
    torchrun(site, bed.node1, *flags, "--rdzv-conf=last_call_timeout=0", *CLASSIFIER[1:])
    site.trial().wait_for_act("gate")
    assert bed.node1.pythons_listen_at() == {bed.node1.address}


def add_interface(host, address):
    """One that leads nowhere, and is the default route."""
    host.inside("ip", "link", "add", "spare", "up", "type", "veth", "peer", "name", "spare-end")
    host.inside("ip", "link", "set", "spare-end", "up")
    host.inside("ip", "address", "add", f"{address}/24", "dev", "spare")
    host.inside("ip", "route", "add", "default", "dev", "spare")


def test_newcomers_that_cannot_work_are_refused_and_the_job_is_untouched(site, bed):
    flags = "--nnodes=1:9", *C10D, "--rdzv-conf=last_call_timeout=0"
    program = "--no-python", "sh", "-c", "echo started; until [ -e stop ]; do sleep 0.1; done"
    first = torchrun(site, bed.node1, *flags, *program)
    first.wait_for("started")
    add_interface(bed.node2, "10.99.0.2")
    bed.node3.block(f"ip saddr {bed.node1.address} tcp flags == syn")
    bed.ctl.block(f"ip saddr {bed.node1.address} tcp flags == syn", "reject with tcp reset")
    on = r"worker-0 on node1 cannot reach worker-\d on"
    cases = [
        (bed.node2, "spare", rf"{on} node2 at 10.99.0.2:\d+: there is no route.*GLOO_SOCKET_IF"),
        (bed.node2, "lo", rf"{on} node2 at 127.0.0.1:\d+: that is a loopback address"),
        (bed.node2, "enp4s0", r"=enp4s0 matches no interface; it has .*eth0 \(192.168.77.12\)"),
        (bed.node3, "", rf"{on} node3 at 192.168.77.13:\d+: nothing answers.*firewall"),
        (bed.ctl, "", rf"{on} ctl at 192.168.77.10:\d+: the connection is refused.*firewall"),
    ]
    for host, interface, pattern in cases:
        node = torchrun(site, host, *flags, *program, env={"GLOO_SOCKET_IFNAME": interface})
        assert re.search(pattern, node.wait(1))
        site.trial().wait_for(lambda p=pattern: re.search(p, site.trial().events()))
    site.write("stop", "")
    assert first.wait().count("started") == 1


def test_with_etcd_no_host_is_special(site, bed, calm):
    """The hosts share no folder, and their clocks are ten minutes out, each way."""
    site.share_nothing()
    site.plan(expect_size(1, 3), gate("crash", at="compute", step=5, worker=0), expect_size(6, 2))
    arguments = "--nnodes=1:3", *etcd(site), "--no-python", *CLASSIFIER
    first = torchrun(site, bed.node1, *arguments)
    first.wait_for("this node is worker-0")
    others = [
        torchrun(site, host, *arguments, env=skewed(site, minutes))
        for host, minutes in ((bed.node2, 10), (bed.node3, -10))
    ]
    trial = site.trial(bed.node2)
    trial.wait_for_act("gate")
    assert "silent" not in first.output()
    bed.node1.crash()
    for node in others:
        assert "a new one took over" in node.wait()
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert len(trial.trace("start")) == 3
    assert "SUCCEEDED" in site.shoal("list", host=bed.node3).stdout
    (follower,) = {"node2", "node3"} - {leader := trial.status().leader_node}
    download = site.shoal("download", trial.name, host=bed.hosts[follower], status=1)
    assert f"on {leader}" in download.stderr


def skewed(site, minutes):
    folder = site.folder / f"clock{minutes}"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import time\nreal = time.time\ntime.time = lambda: real() + {minutes * 60}\n"
    )
    return {"PYTHONPATH": f"{folder}:{site.bed.python_path}"}


def test_a_cut_off_coordinator_yields_and_its_node_rejoins(site, bed, calm):
    site.share_nothing()
    site.plan(
        *(expect_size(1, 2), gate("cut", step=3, rank=0), expect_size(4, 1)),
        *(gate("mend", step=6), expect_size(7, 2)),
    )
    arguments = "--nnodes=1:2", *etcd(site), f"--output-dir={site.folder}/out"
    first = torchrun(site, bed.node1, *arguments, "--no-python", *CLASSIFIER)
    first.wait_for("this node is worker-0")
    second = torchrun(site, bed.node2, *arguments, "--no-python", *CLASSIFIER)
    trial = site.trial(bed.node2)
    trial.wait_for_act("gate")
    deposed = bed.node1.process(site.trial(bed.node1).instance("launcher").pid)
    bed.node1.cut_off()
    trial.open_gate("cut")
    trial.wait_for(lambda: len(trial.trace("act", do="gate")) == 2)
    assert max(entry["step"] for entry in trial.trace("step", worker=0)) == 2
    bed.node1.mend()
    trial.wait_for(lambda: not deposed.is_running())
    trial.open_gate("mend")
    first.wait(), second.wait()
    assert (trial.result(), trial.sizes()[-2:]) == (calm(CLASSIFIER)["hash"], [1, 2])


@pytest.mark.parametrize("disk", ["kept", "wiped"])
def test_with_a_bare_endpoint_survivors_save_and_wait(site, bed, calm, disk):
    site.share_nothing()
    site.plan(expect_size(1, 2), gate("crash", at="compute", step=5, worker=0))
    arguments = "--nnodes=1:2", *C10D, "--liveness-timeout=3", "--no-python", *CLASSIFIER
    torchrun(site, bed.node1, *arguments).wait_for("this node is worker-0")
    survivor = torchrun(site, bed.node2, *arguments)
    trial = site.trial(bed.node2)
    trial.wait_for_act("gate")
    bed.node1.crash()
    survivor.wait_for("the coordinator at node1:1234 is not there")
    survivor.wait_for("waiting with no coordinator, and with a checkpoint of step 5")
    assert list(trial.job.folder.output.glob("checkpoints/step-00000005-*/manifest.json"))
    assert (trial.status().status, "waiting" in trial.status().message) == (State.PENDING, True)
    if disk == "wiped":
        (bed.node1.disk / site.name).rename(bed.node1.disk / f"{site.name}-gone")
    bed.node1.boot()
    returned = torchrun(site, bed.node1, *arguments)
    survivor.wait(), returned.wait()
    assert trial.trace("finish", leader=True)[-1]["hash"] == calm(CLASSIFIER)["hash"]
    (before,) = trial.trace("step", step=4, worker=1)
    assert trial.trace("step", step=19, pid=before["pid"], worker=1)
