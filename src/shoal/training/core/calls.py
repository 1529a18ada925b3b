"""A script's top-level calls, which are numbered, so that a newcomer can skip the finished ones."""

import functools
from collections.abc import Callable

import torch

from shoal.distributed.topic import Checkpointing
from shoal.errors import ShoalError
from shoal.training.checks.data_check import DataCheck
from shoal.training.checks.untracked import Untracked
from shoal.training.core.draws import Draws, generators_among
from shoal.training.core.verification import Verification
from shoal.training.core.workspace import Workspace
from shoal.training.data import seeding
from shoal.training.replica.audit import Auditor
from shoal.training.replica.manager import ReplicaManager
from shoal.training.replica.rerun import stop_if_there
from shoal.training.shards.sharding import Sharding
from shoal.training.state import reach
from shoal.training.state.names import Names
from shoal.training.state.progress import Result, Settings, Signature


class Calls:
    """Also holds what outlasts a call."""

    def __init__(self, manager: ReplicaManager, seed: int, device: torch.device) -> None:
        self.manager, self.seed, self.device = manager, seed, device
        self.is_deterministic = True
        self.count = 0
        self.auditor = Auditor(manager)
        self.untracked = Untracked(manager.job.state)
        self.data_check = DataCheck()
        self.verification = Verification(manager)
        self.sharding = Sharding(manager.shards, device)
        self.workspace = Workspace(self.sharding)
        self._job, self._names = manager.job, Names()
        self._generators: dict[str, object] = {}

    def begin(self, limits: Settings) -> int:
        """Returns the call's number."""
        if self.manager.departed:
            self.manager.depart()
        variables = reach.script_variables()
        self._job.state.survey(variables)
        self._generators = self._names.assign(generators_among(variables))
        self._job.script.begin_call(limits)
        self._job.check_entry = lambda _: None
        self.count += 1
        return self.count - 1

    def enter(
        self,
        name: str,
        describe: Callable[[], Signature] = dict,
        get_ready: Callable[[], None] | None = None,
        *,
        streams: bool = False,
    ) -> bool:
        """True once this replica holds the job's state at the latest call, and False if the job
        has finished that call."""
        job, call = self._job, self.count - 1
        if call >= job.progress.call:
            with seeding.preserved():
                settings = {"the seed": str(self.seed), "threads": str(torch.get_num_threads())}
                job.signature = settings | {"this call": name} | job.state.describe() | describe()
                if self.manager.enter(call, get_ready, streams=streams):
                    job.script.record(job.progress.settings)
                    return True
        if (theirs := job.progress.name_of(call)) != name:
            raise ShoalError(
                f"call {call} is {name} in this script, but was {theirs} in the job that it "
                "continues; the script must make the same calls each time that it runs"
            )
        return False

    def finish(self, result: dict[str, float] | Result | None) -> None:
        """Of a live call."""
        stop_if_there(self.manager)
        self._job.progress.finish_call(result)
        self._job.progress.audit_due = True

    def leave(self) -> None:
        """Whether the call was live or skipped."""
        self._job.script.end_call()
        self._job.state.release()

    def new_draws(self) -> Draws:
        return Draws(self.seed, self._job.state, self._generators)

    def keep_checkpoints(self, names: list[str]) -> None:
        """All wait for each, so that a leader's successor can write it if need be."""
        for name in dict.fromkeys(names):
            save = functools.partial(self.manager.checkpoints.save_or_fail, name=name)
            self.manager.barrier(Checkpointing(self._job.progress.step, name), save)

    def reach_boundary(self) -> None:
        """Newcomers enter here, so whatever they must take part in is recorded in the progress."""
        stop_if_there(self.manager)
        while True:
            self.manager.follow_orders()
            if not self._job.progress.audit_due or self.auditor.try_audit():
                return
