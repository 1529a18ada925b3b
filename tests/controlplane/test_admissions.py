"""Whatever the network, the admitted reach each other, and few are turned away."""

import itertools
import random

import pytest

from shoal.common.control.messages import Fault, Findings, Obstacle
from shoal.controlplane.membership.admissions import LONGEST_RETRY, Admissions
from shoal.controlplane.membership.roster import Contact, Worker


def settle(admissions, workers, broken, now, doubted=None):
    """`broken` holds the (caller, callee) pairs of hosts that fail. Returns the refusals."""
    refusals = admissions.advance(workers, now, doubted)
    while admissions.is_busy:
        for worker in workers:
            if probe := admissions.probe_for(worker):
                faults = [
                    Fault(index, Obstacle.SILENCE, inbound=(probe.host, host) not in broken)
                    for index, (host, _) in probe.targets.items()
                    if {(probe.host, host), (host, probe.host)} & broken
                ]
                worker.findings = Findings(probe.number, tuple(faults))
        refusals |= admissions.advance(workers, now)
    for worker, reason in refusals.items():
        worker.refusal = reason
    return refusals


def on(host, index):
    return Worker(index, 1, Contact.CONNECTED, node=host, host=host)


@pytest.mark.parametrize("seed", range(100))
def test_random_networks(seed):
    chance, admissions, workers = random.Random(seed), Admissions(), []
    hosts = "abcdef"
    broken = {pair for pair in itertools.permutations(hosts, 2) if chance.random() < 0.1}
    for wave in range(3):
        members = [worker for worker in workers if worker.admitted]
        workers += [on(chance.choice(hosts), len(workers) + n) for n in range(chance.randint(1, 4))]
        refusals = settle(admissions, workers, broken, wave * LONGEST_RETRY)
        admitted = {worker.host for worker in workers if worker.admitted}
        assert admitted
        assert all(member.admitted for member in members)
        assert not broken & set(itertools.permutations(admitted, 2))
        for worker, reason in refusals.items():
            assert any(f" on {a} cannot" in reason and f" on {b} at" in reason for a, b in broken)
            assert f" on {worker.host} " in reason
    settle(admissions, workers, set(), 9 * LONGEST_RETRY)
    assert all(worker.admitted for worker in workers)


def test_a_leader_that_has_lost_all_the_others_is_the_one_to_go():
    admissions, workers = Admissions(), [on(host, index) for index, host in enumerate("abcd")]
    settle(admissions, workers, set(), 0)
    assert list(settle(admissions, workers, {("a", h) for h in "bcd"}, 1, workers)) == workers[:1]


def test_a_target_that_died_is_no_reason_to_refuse_a_newcomer():
    admissions, (member, newcomer) = Admissions(), (on("a", 0), on("b", 1))
    settle(admissions, [member], set(), 0)
    admissions.advance([member, newcomer], 1)
    member.contact = Contact.SILENT
    assert settle(admissions, [member, newcomer], {("b", "a")}, 2) == {}
    assert newcomer.admitted
