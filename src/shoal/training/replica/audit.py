"""Checking that the replicas still hold the same state."""

import time

from msgspec import Struct

from shoal.distributed.topic import AnyTopic, Auditing
from shoal.errors import ShoalError
from shoal.training.replica.manager import RedoError, ReplicaManager
from shoal.training.state.progress import DIGESTS, Signature, first_difference

_TIME_SHARE = 1 / 300
"""Of training that may go to audits."""


class _Statement(Struct):
    signature: Signature
    digests: dict[str, int] = {}
    shard_digests: dict[str, int] = {}
    """Only the same shard of another replica has the same ones."""


class Auditor:
    def __init__(self, manager: ReplicaManager) -> None:
        self._manager = manager
        self._next_at = 0.0

    def is_due(self) -> bool:
        return self._manager.processes > 1 and time.monotonic() >= self._next_at

    def try_audit(self, topic: AnyTopic | None = None) -> bool:
        """One round, and False if the group changed before it committed. What was tracked just now
        takes the leader's values; any other difference is the script's doing, and an error."""
        manager, job = self._manager, self._manager.job
        began_at = time.thread_time()
        statement = _Statement(job.signature)
        if manager.processes > 1:
            snapshot = job.state.snapshot(with_attributes=False)
            digests = statement.digests = snapshot.digests()
            statement.shard_digests = {
                key: digests.pop(key) for key in snapshot.outline.sharded_names()
            }

        def copy(names: list[str]) -> None:
            if names:
                if manager.rank == 0:
                    manager.transfer.copy_among_shards(names)
                manager.transfer.copy_from_leader(manager.group, names)

        topic = topic or Auditing(job.progress.step, job.progress.call)
        try:
            manager.run_round(topic, statement, self._to_copy, (_Statement, list[str]), copy)
        except RedoError:
            return False
        job.progress.audit_due, job.progress.newly_tracked = False, []
        self._next_at = time.monotonic() + (time.thread_time() - began_at) / _TIME_SHARE
        return True

    def _to_copy(self, statements: list[_Statement]) -> list[str]:
        progress, lead = self._manager.job.progress, statements[0]
        ignoring = () if progress.exact else DIGESTS
        names = set()
        shards = self._manager.shards.size
        for number, other in enumerate(statements[1:], start=1):
            rank, shard = divmod(number, shards)
            who = f"{rank}" + f" (shard {shard})" * (shards > 1)
            where = f"on rank {who}", "on the leader"
            if difference := first_difference(other.signature, lead.signature, where, ignoring):
                raise ShoalError(difference)
            ours = lead.digests | statements[shard].shard_digests
            theirs = other.digests | other.shard_digests
            for key in ours | theirs:
                if ours.get(key) == theirs.get(key):
                    continue
                name = key.partition(".")[0]
                # Unlike platforms drift by rounding, through no fault of the script's.
                if name not in progress.newly_tracked and progress.exact:
                    raise ShoalError(
                        f"the replicas have drifted apart: by step {progress.step}, {key} differs "
                        f"between ranks 0 and {who}. Change tracked state alike on every replica, "
                        "never in leader-only code or by a replica's own loss"
                    )
                names.add(name)
        return sorted(names)
