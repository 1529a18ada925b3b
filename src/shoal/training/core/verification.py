"""When `verify_every` has a pass checked, and where it cannot."""

from shoal.errors import UsageError
from shoal.training.data.inputs import check_count
from shoal.training.replica.manager import ReplicaManager


class Verification:
    def __init__(self, manager: ReplicaManager) -> None:
        self.every: int | None = None
        self.checked_group: object = None
        self._manager = manager
        self._excuse = ""

    def set_up(self, every: int | None, *, is_deterministic: bool) -> None:
        self.every = None if every is None else check_count("verify_every", every, 1)
        if not is_deterministic:
            self.refuse("deterministic=False, under which replicas may differ")

    def refuse(self, what: str) -> None:
        if self.every:
            raise UsageError(f"verify_every does not work with {what}; leave one of them out")

    def is_due(self, step: int) -> bool:
        """All replicas agree on it. A new group is checked at once, so that a faulty device adds
        nothing even if it is given to the job again."""
        manager = self._manager
        if not self.every:
            return False
        excuse = "" if manager.size > 1 else "there is no second replica"
        excuse = excuse if manager.job.progress.exact else "the job mixes hardware or versions"
        if excuse and excuse != self._excuse and manager.rank == 0:
            manager.link.note(f"verify_every checks nothing from step {step}, since {excuse}")
        self._excuse = excuse
        return not excuse and (step % self.every == 0 or manager.group is not self.checked_group)
