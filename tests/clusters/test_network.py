"""Hosts that have only IPv6, and what their switch can read."""

import re
import sys
from pathlib import Path

import pytest

from tests.acts import expect_size, gate, kill
from tests.clusters.test_torchrun import torchrun
from tests.harness import python, running, wait_until

WITH_SECRETS = """import classifier, rig, torch
def join(join=rig.join, **options):
    run, weights = join(**options), torch.tensor(list(b"secret weights" * 999), dtype=torch.uint8)
    run.track(mine={"weights": weights, "text": "secret text"})
    print("secret output")
    return run
rig.join = join
classifier.main()"""

THROUGH_THE_RELAY = """from shoal.training.replica import precopy, relay
def write(link, stripe, write=relay._write):
    if b"secret weights" in bytes(stripe):
        print("relayed")
    write(link, stripe)
relay.WORTH_RELAYING, relay._STRIPE, relay._write = 1, 1000, write
precopy.Copies.fetch = lambda *_: None
"""

STRANGER = """import sys
from shoal.common.control.connection import Connection, wait_at_most
Connection.dial((sys.argv[1], int(sys.argv[2])), "another job's", wait_at_most(30))"""

HOROVOD_AND_GLOO = """import torch, torch.distributed as dist, horovod.torch as hvd
dist.init_process_group("gloo")
dist.all_reduce(value := torch.ones(1))
dist.destroy_process_group()
hvd.init()
calls = [hvd.allreduce_async(torch.ones(1), op=hvd.Sum) for _ in range(20)]
print(int(value), int(sum(map(hvd.synchronize, calls))), *hvd.allgather_object("secret object"))
hvd.broadcast(torch.tensor(list(b"open tensor" * 9), dtype=torch.uint8), 0)"""


@pytest.fixture
def overheard(bed, tmp_path):
    """Gives all that has crossed the switch so far."""
    frames, script = tmp_path / "frames", Path(__file__).with_name("capture.py")
    inside = "ip", "netns", "exec", f"{bed.name}-switch"

    def read():
        bed.ctl.run("bash", "-c", "echo end of the capture >/dev/udp/node1/9")
        wait_until(lambda: b"end of the capture" in frames.read_bytes(), "the capture to catch up")
        return frames.read_bytes()

    with running([*inside, sys.executable, "-P", script, frames]):
        wait_until(frames.exists, "the capture to begin")
        yield read


def test_a_job_grows_and_loses_its_leader_with_nothing_overheard(site, bed, calm, overheard):
    bed.use_only_ipv6()
    site.plan(gate("grow", step=3), expect_size(4, 2), kill(8, 0, whom="agent"))
    hosts, script = f"[{bed.node1.ipv6}]:1,node2", site.write("train.py", WITH_SECRETS)
    trial = site.submit("--hosts", hosts, "--workers=1", "--", "python", script)
    trial.wait_for_act("gate")
    ((host, port),) = trial.job.folder.read_term().addresses
    refusal = site.run("python", "-c", STRANGER, host, port, host=bed.node3, status=1).stderr
    assert (host, "TokenError" in refusal) == (bed.ctl.ipv6, True)
    site.shoal("scaleout", "--name=job", "--timeout=0", host=bed.node3)
    trial.open_gate("grow")
    assert trial.result() == calm(python("classifier.py"))["hash"]
    assert trial.sizes()[:3] == [1, 2, 1]
    assert "[worker-1] secret output" in trial.log()
    frames = overheard()
    assert (b"use TLS" in frames, set(re.findall(rb"secret \w+", frames))) == (True, set())


@pytest.mark.long
def test_a_state_from_several_donors_is_not_overheard(site, bed, calm, overheard):
    bed.use_only_ipv6()
    site.plan(gate("grow", step=3, rank=0), expect_size(4, 3))
    script = site.write("train.py", THROUGH_THE_RELAY + WITH_SECRETS)
    trial = site.submit("--hosts=node1,node2,node3", "--workers=2", "--", "python", script)
    trial.wait_for_act("gate")
    site.shoal("scaleout", "--name=job", "--timeout=0")
    trial.open_gate("grow")
    assert trial.result() == calm(python("classifier.py"))["hash"]
    assert set(re.findall(r"worker-(.)] relayed", trial.log())) == {"0", "1"}
    assert b"secret" not in overheard()


@pytest.mark.long
def test_sharded_replicas_grow_and_lose_their_leader(site, bed, calm, overheard):
    bed.use_only_ipv6()
    site.plan(gate("grow", step=2), expect_size(3, 2), kill(5, 0, whom="agent"))
    command, shards = python("sharded.py", 8), ("--procs=2", "--shards=2")
    trial = site.submit("--hosts=node1:2,node2:2", "--workers=1", *shards, "--", *command)
    trial.wait_for_act("gate")
    site.shoal("scaleout", "--name=job", "--timeout=0")
    trial.open_gate("grow")
    assert (trial.result(), trial.sizes()[:3]) == (calm(command)["hash"], [1, 2, 1])
    frames = overheard()
    assert (b"use TLS" in frames, b"embedding.weight" in frames) == (True, False)


@pytest.mark.long
def test_gloo_is_overheard_and_horovods_hub_is_not(site, bed, overheard):
    bed.use_only_ipv6()
    flags = "--nnodes=2", f"--master-addr={bed.node1.ipv6}", "--no-python"
    command = "shoal", "exec", "python", "-c", HOROVOD_AND_GLOO
    cold = {"SHOAL_WARM_START": "0"}
    nodes = [
        torchrun(site, host, f"--node-rank={rank}", *flags, *command, env=cold)
        for rank, host in enumerate((bed.node1, bed.node2))
    ]
    for node in nodes:
        assert "2 40 secret object secret object" in node.wait()
    frames = overheard()
    assert (b"open tensor" in frames, b"secret object" in frames) == (True, False)
