"""Who holds what in the pool."""

import os

from msgspec import Struct

from shoal.backends.local import slots_here
from shoal.backends.pool.ledger import SharedLedger
from shoal.backends.pool.policy import Slot, divide
from shoal.common.job.store import home


class Tenancy(Struct, frozen=True):
    """Sizes count workers."""

    job: str
    priority: int
    is_dynamic: bool
    least: int
    most: int
    share: int
    slots: list[str]


class Pool(Struct, frozen=True):
    jobs: list[Tenancy]
    free: list[str]


def survey() -> Pool:
    claims = sorted(SharedLedger(home()).read().values(), key=lambda c: (-c.priority, c.arrival))
    shares = divide(claims)
    held = {claim.job: [slot for group in claim.groups for slot in group] for claim in claims}
    own = slots_here(os.environ, are_gpus=True) or slots_here(os.environ, are_gpus=False)
    known = dict.fromkeys([*own, *(slot for claim in claims for slot in claim.room)])
    taken = {slot for slots in held.values() for slot in slots}
    jobs = [
        Tenancy(
            c.job,
            c.priority,
            not c.is_fixed,
            c.least,
            c.most,
            len(shares[c.job]),
            _named(held[c.job]),
        )
        for c in claims
    ]
    return Pool(jobs, _named([slot for slot in known if slot not in taken]))


def _named(slots: list[Slot]) -> list[str]:
    return [f"[{host}]:{name}" if ":" in host else f"{host}:{name}" for host, name in slots]
