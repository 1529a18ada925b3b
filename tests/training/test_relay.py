"""All holders send a large state at once, and newcomers that come together share the pause."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.common.control.connection import wait_at_most
from shoal.common.control.messages import Phase, Placement, ReplicaReport, ReplicaStatus
from shoal.controlplane.membership.generations import Generations
from shoal.controlplane.membership.roster import Contact, Replica, Worker
from shoal.distributed.group import PeerListener
from shoal.training.replica import relay
from shoal.training.replica.relay import Relay, Route, TensorEntry
from tests.acts import kill, scale
from tests.harness import PATIENCE, python


def test_newcomers_get_the_leaders_bytes_from_all_donors(monkeypatch):
    monkeypatch.setattr(relay, "_STRIPE", 1000)
    chance, sizes = random.Random(0), [30_000, 0, 59_000, 700, 3000]
    states = [[bytearray(chance.randbytes(size)) for size in sizes]] * 3
    states[2] = [*states[0][:3], bytearray(700), bytearray(3000)]  # One has gone astray.
    states[1] = states[2]
    states += [[bytearray(size) for size in sizes] for _ in range(3)]
    listeners = [PeerListener("127.0.0.1", "token") for _ in states]
    route = Route([0, 1, 2], {rank: ("127.0.0.1", listeners[rank].port) for rank in (3, 4, 5)})
    entries = [
        TensorEntry(number, size, is_the_leaders=number == 4) for number, size in enumerate(sizes)
    ]
    sent, write = Counter(), relay._write
    monkeypatch.setattr(relay, "_write", lambda *to: (sent.update({to[0]: len(to[1])}), write(*to)))

    def replica(rank):
        own = Relay(listeners[rank], 1, route, entries, wait_at_most(PATIENCE))
        part = own.donate if rank in route.donors else own.receive
        part(rank, lambda number: memoryview(states[rank][number]))

    with ThreadPoolExecutor(len(states)) as threads:
        list(threads.map(replica, range(len(states))))
    assert states[3:] == [states[0]] * 3
    assert sorted(sent.values()) == [29_700, 30_000, 33_700, 93_400, 93_400]


def test_two_newcomers_join_at_once_though_a_donor_dies(lab, calm):
    command = lab.script(
        "import rig, torch, unforeseen\nrig.relay.WORTH_RELAYING = 1\nunforeseen.main()\n"
    )
    acts = [scale(3, 4), kill(None, 1, "donating", after=2)]
    trial = lab.start(command, acts, workers=2)
    assert trial.result() == calm(python("unforeseen.py"))["hash"]
    assert len(trial.trace("act", do="signal")) == 1
    assert trial.sizes()[-1] == 4


@pytest.mark.parametrize(("ready_at", "sizes"), [(13, [1, 3]), (15, [1, 2, 3])])
def test_a_newcomer_waits_for_the_next_as_long_as_it_took_to_start(ready_at, sizes):
    workers = [Worker(n, contact=Contact.CONNECTED, admitted=True) for n in range(3)]
    replicas = [Replica(worker, 0, 1, Placement(), 10, 0) for worker in workers]
    generations, seen = Generations(1, 0), {}
    for now in range(17):
        group = generations.current
        for replica, ready in zip(replicas, (0, 12, ready_at), strict=True):
            status = ReplicaStatus(Phase.READY if now >= ready else Phase.STARTING)
            if group and replica in group.ranks:
                status = ReplicaStatus(Phase.TRAINING, generation=group.number, rank=0)
                seen[group.number] = len(group.members)
            replica.report = ReplicaReport(1, status)
        generations.notice_formation()
        known = replicas if now >= 10 else replicas[:1]
        generations.advance(known, now, stopping=False, save_at=None, all_known=True)
    assert list(seen.values()) == sizes
