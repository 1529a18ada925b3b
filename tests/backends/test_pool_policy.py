"""The policy's properties, over random pools, and tenants that act on it in any order."""

import random

import pytest
from msgspec.structs import replace

from shoal.backends.pool.ledger import Ledger
from shoal.backends.pool.policy import Claim, divide, useful_sizes
from shoal.backends.pool.tenant import Tenant

SEEDS = range(150)


def slots(count, host="a"):
    return tuple((host, str(number)) for number in range(count))


FOUR = slots(4)


def dynamic(job, most, room=FOUR, least=1, **more):
    return Claim(job=job, arrival=ord(job), room=room, least=least, most=most, **more)


def fixed(job, size, **more):
    return dynamic(job, size, least=size, is_fixed=True, **more)


def sizes(*claims):
    return {job: len(groups) for job, groups in divide(claims).items()}


def random_claims(chance, *, alike):
    rooms = [slots(chance.randint(1, 8), host) for host in "abc"]
    claims = []
    for job in "pqrstu"[: chance.randint(1, 6)]:
        room = rooms[0] if alike else sum(chance.sample(rooms, chance.randint(1, 3)), ())
        least, is_fixed = chance.randint(1, 3), chance.random() < 0.3
        more = {"priority": chance.choice((0, 0, 1)), "is_fixed": is_fixed}
        if not alike:
            more |= {"width": chance.choice((1, 1, 2)), "micro_batches": chance.choice((0, 4, 6))}
        most = least if is_fixed else least + chance.randint(0, 8)
        claims.append(dynamic(job, most, room, least, **more))
    return claims


def holding(claims):
    shares = divide(claims)
    return [
        replace(c, groups=tuple(shares[c.job]), assured=len(shares[c.job]) * c.is_fixed)
        for c in claims
    ]


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([dynamic("a", 4)], [4]),
        ([dynamic("a", 4), dynamic("b", 4)], [2, 2]),
        ([dynamic("a", 4), dynamic("b", 1)], [3, 1]),
        ([dynamic("a", 4, micro_batches=4), dynamic("b", 1)], [2, 1]),
        ([dynamic("a", 4), fixed("b", 3)], [1, 3]),
        ([fixed("a", 3), fixed("b", 2), fixed("c", 1)], [3, 0, 0]),
        ([fixed("a", 3), fixed("b", 2, priority=1)], [0, 2]),
        ([fixed("a", 3, assured=3), fixed("b", 2, priority=1)], [3, 0]),
        ([dynamic("a", 4), fixed("b", 4, priority=1)], [0, 4]),
        ([fixed("a", 5), dynamic("b", 4)], [0, 4]),
        ([fixed("a", 3), fixed("b", 2), fixed("c", 1, room=slots(1, "other"))], [3, 0, 1]),
    ],
)
def test_examples(claims, expected):
    assert list(sizes(*claims).values()) == [
        expected[claims.index(c)] for c in sorted(claims, key=lambda c: -c.priority)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_division_is_sound_and_stays(seed):
    chance = random.Random(seed)
    *running, newcomer = random_claims(chance, alike=False)
    claims = [*holding(running), newcomer]
    shares = divide(claims)
    given = [slot for groups in shares.values() for group in groups for slot in group]
    assert len(given) == len(set(given))
    for claim in claims:
        groups = shares[claim.job]
        assert len(groups) in (0, claim.least, *useful_sizes(claim))
        assert len(groups) >= claim.assured
        assert set(claim.groups) <= set(groups) or not claim.is_fixed
        for group in groups:
            assert len(group) == claim.width and set(group) <= set(claim.room)
            assert len({host for host, _ in group}) == 1
    assert divide(chance.sample(claims, len(claims))) == shares
    settled = holding(holding(holding(claims)))
    assert holding(settled) == settled


@pytest.mark.parametrize("seed", SEEDS)
def test_one_pool_is_shared_fairly_and_whole_with_no_needless_move(seed):
    *running, newcomer = random_claims(random.Random(seed), alike=True)
    claims = [*holding(running), newcomer]
    shares = divide(claims)
    size = {job: len(groups) for job, groups in shares.items()}
    hungry = [claim for claim in claims if 0 < size[claim.job] < claim.most]
    assert not hungry or sum(size.values()) == len(newcomer.room)
    for claim in claims:
        assert len(set(claim.groups) & set(shares[claim.job])) == min(
            len(claim.groups), size[claim.job]
        )
        if size[claim.job] > claim.least:
            assert all(size[claim.job] <= size[other.job] + 1 for other in hungry)


@pytest.mark.parametrize("seed", range(40))
def test_tenants_never_hold_one_slot_together_and_come_to_rest(seed):
    chance, ledger = random.Random(seed), Ledger()
    claims = random_claims(chance, alike=False)
    tenants, in_use = {c.job: Tenant(ledger, c.job) for c in claims}, {c.job: [] for c in claims}

    def act(claim, *, has_crashed=False, is_slow=False):
        if has_crashed:
            tenants[claim.job] = Tenant(ledger, claim.job)
        tenant, own = tenants[claim.job], in_use[claim.job]
        tenant.update(claim, own)
        own[:] = dict.fromkeys([*(own if is_slow else ()), *tenant.held])
        used = [slot for groups in in_use.values() for group in groups for slot in group]
        assert len(used) == len(set(used))

    for _ in range(60):
        act(chance.choice(claims), has_crashed=chance.random() < 0.1, is_slow=chance.random() < 0.6)
    for claim in claims * 8:
        act(claim)
    shares = divide(list(ledger.read().values()))
    assert {job: set(groups) for job, groups in in_use.items()} == {
        j: set(s) for j, s in shares.items()
    }
