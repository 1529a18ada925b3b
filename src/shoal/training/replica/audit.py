"""Checking that the replicas still hold the same state."""

import time

from msgspec import Struct

from shoal.errors import ShoalError
from shoal.training.replica.manager import Member
from shoal.training.state.progress import DIGESTS, Signature, first_difference

_TIME_SHARE = 1 / 300
"""Of training that may go to audits."""


class _Statement(Struct):
    signature: Signature
    digests: dict[str, int]


class Auditor:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._next_at = 0.0

    def is_due(self) -> bool:
        return self._member.size > 1 and time.monotonic() >= self._next_at

    def audit(self, topic: str) -> None:
        """One round, so it may raise RedoError. What was tracked just now takes the leader's
        values; any other difference is the script's doing, and an error."""
        member, custody = self._member, self._member.custody
        began_at = time.thread_time()
        digests = custody.state.snapshot(with_attributes=False).digests() if member.size > 1 else {}

        def copy(names: list[str]) -> None:
            if names:
                custody.copy_from_leader(member.group, list(range(1, member.size)), names)

        statement = _Statement(custody.signature, digests)
        member.attempt(topic, statement, self._to_copy, (_Statement, list[str]), copy)
        custody.progress.audit_due, custody.progress.newly_tracked = False, []
        self._next_at = time.monotonic() + (time.thread_time() - began_at) / _TIME_SHARE

    def _to_copy(self, statements: list[_Statement]) -> list[str]:
        progress, lead = self._member.custody.progress, statements[0]
        ignoring = () if progress.exact else DIGESTS
        names = set()
        for rank, other in enumerate(statements[1:], start=1):
            where = f"on rank {rank}", "on the leader"
            if difference := first_difference(other.signature, lead.signature, where, ignoring):
                raise ShoalError(difference)
            for key in lead.digests | other.digests:
                if lead.digests.get(key) == other.digests.get(key):
                    continue
                name = key.partition(".")[0]
                # Unlike platforms drift by rounding, through no fault of the script's.
                if name not in progress.newly_tracked and progress.exact:
                    raise ShoalError(
                        f"the replicas have drifted apart: by step {progress.step}, {key} differs "
                        f"between ranks 0 and {rank}. Change tracked state alike on every replica, "
                        "never in leader-only code or by a replica's own loss"
                    )
                names.add(name)
        return sorted(names)
